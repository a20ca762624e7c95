"""Compares methods over their seeds and games."""
