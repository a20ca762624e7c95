"""Learners turn unrolls into new weights, checkpoints and metrics."""
