"""Atari, through the Arcade Learning Environment."""
