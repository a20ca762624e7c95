"""Random changes to stacks of [n, depth, height, width, channels]. All of a stack changes alike."""

import math
from collections.abc import Callable

import numpy as np

from levelfleet.core.spaces import Picture

_PADDING = 3 / 16
_ENLARGEMENT = 84 / 64
_JITTER = 0.4


def augmented(
    stacks: np.ndarray,
    picture: Picture | None,
    change: Callable[[np.ndarray, np.random.Generator], np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """For stacks of frames in any layout. Action masks at their ends stay as they are."""
    assert picture
    if (size := math.prod(picture)) < math.prod(stacks.shape[2:]):
        changed = augmented(stacks[..., :size], picture, change, rng)
        return np.concatenate([changed, stacks[..., size:]], axis=-1)
    return change(stacks.reshape(len(stacks), -1, *picture[1:]), rng).reshape(stacks.shape)


def crop(stacks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shifts by up to 12 pixels in 64, and fills the gap with the edge's pixels."""

    def lines(side: int) -> np.ndarray:
        reach = round(_PADDING * side)
        shifts = rng.integers(-reach, reach + 1, size=(len(stacks), 1))
        return (np.arange(side) + shifts).clip(0, side - 1)

    return _resampled(stacks, *map(lines, stacks.shape[2:4]))


def zoom(stacks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Enlarges from 64 pixels to 84, and crops to the first size."""

    def lines(side: int) -> np.ndarray:
        large = round(_ENLARGEMENT * side)
        shifts = rng.integers(large - side + 1, size=(len(stacks), 1))
        return (np.arange(side) + shifts) * side // large

    return _resampled(stacks, *map(lines, stacks.shape[2:4]))


def color(stacks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Jitters contrast, brightness and the balance of the channels."""
    shape = (len(stacks), 1, 1, 1, stacks.shape[-1])
    pixels = stacks.astype(np.float32)
    contrast, brightness = rng.uniform(1 - _JITTER, 1 + _JITTER, (2, *shape[:-1], 1))
    gains = brightness * rng.uniform(1 - _JITTER / 2, 1 + _JITTER / 2, shape)
    greys = pixels.reshape(len(stacks), -1).mean(axis=1).reshape(*shape[:-1], 1)
    pixels *= (gains * contrast).astype(np.float32)
    pixels += (gains * (1 - contrast) * greys).astype(np.float32)
    return pixels.clip(0, 255).astype(np.uint8) if stacks.dtype == np.uint8 else pixels


def _resampled(stacks: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    each = zip(stacks, rows, columns, strict=True)
    return np.array([stack.take(r, axis=1).take(c, axis=2) for stack, r, c in each])
