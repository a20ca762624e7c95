"""Encoders, cores, heads and distributions."""
