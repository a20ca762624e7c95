"""What an env shows, and what it can be told."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

SMALLEST_IMAGE = 36
"""Pixels a side that convolutions need."""
UNBOUNDED = 1e30
"""Stands for infinity, which JSON lacks."""

Bounds = tuple[tuple[float, ...], tuple[float, ...]]


class Field(NamedTuple):
    """One array of a structured observation. A frame holds them all, flat and side by side."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    is_bytes: bool = False
    classes: int = 0
    """Above 0, each value is one of so many, counted from `first_class`, and is held one-hot."""
    first_class: int = 0

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (self.classes or 1)

    @property
    def is_image(self) -> bool:
        return self.is_bytes and _is_image(self.shape)


@dataclass(frozen=True)
class Spaces:
    frame_shape: tuple[int, ...]
    """(height, width, channels) for images."""
    frame_dtype: str
    actions: int
    """How many there are, or for continuous ones how many numbers make one."""
    bounds: Bounds | None = None
    """The lowest and the highest continuous action."""
    fields: tuple[Field, ...] = ()
    first_action: int = 0
    """What the env calls our action 0."""
    ranges: tuple[Bounds, ...] = field(default=(), compare=False)
    """The bounds of each field, or of a plain frame; none for bytes from 0 to 255.

    One number stands for equal ones. A network keeps those that it was made with, so it can play
    an env that has others.
    """

    @property
    def has_images(self) -> bool:
        return _is_image(self.frame_shape) or any(each.is_image for each in self.fields)

    @classmethod
    def from_json(cls, written: Mapping[str, Any]) -> "Spaces":
        values = {name: _frozen(value) for name, value in written.items()}
        values["fields"] = tuple(Field(*each) for each in values.get("fields", ()))
        return cls(**values)


def _is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and min(shape[:2]) >= SMALLEST_IMAGE


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
