"""RLlib's own algorithms as jobs."""
