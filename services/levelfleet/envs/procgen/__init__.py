"""Procgen: sixteen games with generated levels."""
