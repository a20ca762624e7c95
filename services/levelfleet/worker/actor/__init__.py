"""An actor's end of the unroll stream."""
