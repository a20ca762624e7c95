"""What an env shows, and what it can be told."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

SMALLEST_IMAGE = 36
"""Pixels a side that convolutions need."""
SMALLEST_GRID = 5
"""Cells a side that an array needs to count as a grid."""
_MOST_OBLONG = 4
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


class Picture(NamedTuple):
    """How an image's values lie in memory. Planes are channels that come before the pixels."""

    planes: int
    height: int
    width: int
    channels: int


@dataclass(frozen=True)
class Spaces:
    frame_shape: tuple[int, ...]
    """(height, width, channels) for images."""
    frame_dtype: str
    actions: int
    """How many there are. For continuous ones, how many numbers make one; with `choices`, their
    sum."""
    bounds: Bounds | None = None
    """The lowest and the highest continuous action."""
    fields: tuple[Field, ...] = ()
    first_action: int = 0
    """What the env calls our action 0."""
    choices: tuple[int, ...] = field(default=(), kw_only=True)
    """Where an action is several discrete choices: how many values each has."""
    first_choices: tuple[int, ...] = field(default=(), kw_only=True)
    """What the env calls the value 0 of each."""
    mask: str = field(default="", kw_only=True, compare=False)
    """Where the env says which actions are legal, if it does: observation, info or method."""
    frame_path: tuple[str | int, ...] = field(default=(), kw_only=True)
    """Where a plain frame lies in a Dict that holds only it and a mask."""
    # A network keeps the rest as it was made, so it can play an env that declares other bounds.
    is_fitted: bool = field(default=False, compare=False)
    """Whether a network follows the bounds, and finds images in any layout."""
    ranges: tuple[Bounds, ...] = field(default=(), compare=False)
    """If so, the bounds of each part. One number stands for equal ones."""
    dtypes: tuple[str, ...] = field(default=(), compare=False)
    """Of each part, as the env declares them."""
    action_shape: tuple[int, ...] | None = field(default=None, compare=False)
    """Of one action, as the env declares it. By default, an action is flat."""
    action_dtype: str = field(default="", compare=False)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        """Of a frame as simulators give it, and networks take it. `core.masks` packs frames."""
        return (math.prod(self.frame_shape) + self.actions,) if self.mask else self.frame_shape

    @property
    def action_row(self) -> tuple[int, ...]:
        """The shape of one of our actions."""
        return (self.actions,) if self.bounds else (len(self.choices),) if self.choices else ()

    @property
    def own_shape(self) -> tuple[int, ...]:
        """That of one of the env's."""
        return self.action_row if self.action_shape is None else self.action_shape

    @property
    def own_dtype(self) -> str:
        return self.action_dtype or ("float32" if self.bounds else "int64")

    @property
    def firsts(self) -> int | tuple[int, ...]:
        """What turns one of our discrete actions into the env's, if it is added."""
        return self.first_choices or self.first_action

    @property
    def is_grey(self) -> bool:
        """Whether an observation is one grey frame, which a library may give in stacks."""
        return self.frame_shape[2:] == (1,) and not self.frame_path

    @property
    def parts(self) -> tuple[Field, ...]:
        """Its fields, or a plain frame as one."""
        return self.fields or (
            Field(self.frame_path, self.frame_shape, self.frame_dtype == "uint8"),
        )

    @property
    def pictures(self) -> list[Picture | None]:
        """For each part, if it is an image that convolutions can take."""
        return list(map(self._picture, self.parts))

    @property
    def has_images(self) -> bool:
        return any(self.pictures)

    @property
    def grids(self) -> list[Picture | None]:
        """For each part, if it is an image, or a smaller grid such as a board."""
        return [picture or self._grid(number) for number, picture in enumerate(self.pictures)]

    def own_shapes(self, stack: int, pool: int = 1) -> list[tuple[int, ...]]:
        """Of each part of an observation, as a user's network gets it."""
        shapes = []
        for part, grid in zip(self.parts, self.grids, strict=True):
            shape = (stack,) * (stack > 1) + part.shape + (part.classes,) * (part.classes > 0)
            if grid:
                shape = stack * grid.planes * grid.channels, grid.height // pool, grid.width // pool
            shapes.append(shape)
        return shapes

    def _grid(self, number: int) -> Picture | None:
        part = self.parts[number]
        match () if part.classes else part.shape:
            case (height, width) if self._has_like_cells(number):
                grid = Picture(1, height, width, 1)
            # Equal sides tell where the channels are. Failing that, they are the shorter end.
            case (a, b, c) if a != b and (b == c or a < c):
                grid = Picture(a, b, c, 1)
            case (height, width, channels):
                grid = Picture(1, height, width, channels)
            case (planes, height, width, channels):
                grid = Picture(planes, height, width, channels)
            case _:
                return None
        short, long = sorted(grid[1:3])
        return grid if short >= SMALLEST_GRID and long <= _MOST_OBLONG * short else None

    def _has_like_cells(self, number: int) -> bool:
        """Unlike a table of measurements, whose columns have other bounds each, or none."""
        if not self.is_fitted:
            return False
        low, high = self.ranges[number]
        is_bounded = low[0] > -UNBOUNDED and high[0] < UNBOUNDED
        return len(low) == len(high) == 1 and (is_bounded or "float" not in self.dtypes[number])

    def _picture(self, part: Field) -> Picture | None:
        shape = part.shape
        if not self.is_fitted and (len(shape) != 3 or (self.fields and not part.is_bytes)):
            return None
        # The height and the width are the first two long axes, and only channels may follow.
        for place in range(len(shape) - 1 if self.is_fitted else 1):
            (height, width), rest = shape[place : place + 2], shape[place + 2 :]
            if min(height, width) >= SMALLEST_IMAGE and len(rest) <= 1 and not part.classes:
                return Picture(math.prod(shape[:place]), height, width, math.prod(rest))
        return None

    @classmethod
    def from_json(cls, written: Mapping[str, Any]) -> "Spaces":
        values = {name: _frozen(value) for name, value in written.items()}
        values["fields"] = tuple(Field(*each) for each in values.get("fields", ()))
        return cls(**values)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
