"""Walks through an env's wrappers."""

from collections.abc import Iterator
from typing import Any


def layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the game."""
    while env is not None:
        yield env
        env = vars(env).get("env")
