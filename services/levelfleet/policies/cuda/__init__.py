"""CUDA graphs and streams."""
