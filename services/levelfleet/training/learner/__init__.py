"""Turns unrolls into new weights, checkpoints and metrics."""
