"""A learner's end of the unroll streams, and data-parallel learners."""
