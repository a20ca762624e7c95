"""Data-regularised actor-critic."""
