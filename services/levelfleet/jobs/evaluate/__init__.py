"""Scores a fixed policy."""
