"""Decoupled advantage actor-critic."""
