"""Diversity is all you need."""
