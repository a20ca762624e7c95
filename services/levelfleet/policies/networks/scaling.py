"""From the units of an env's spaces to those of a network."""

import numpy as np
import torch
from torch import Tensor

from levelfleet.core.spaces import UNBOUNDED, Bounds, Spaces

_WIDEST = 2**16
"""Bounds that lie further apart stand for none."""


def input_scaling(spaces: Spaces) -> tuple[Tensor, Tensor] | None:
    """What to multiply a frame's values by, and then to add. None for plain bytes, or no change.

    Values that begin at 0 end at 1, as pixels do. Others go from -1 to 1.
    """
    scales, shifts = [], []
    for number, (part, picture) in enumerate(zip(spaces.parts, spaces.pictures, strict=True)):
        is_pixels = part.is_bytes and (picture or not (spaces.fields or spaces.is_fitted))
        ends = spaces.ranges[number] if spaces.is_fitted else ((-UNBOUNDED,), (UNBOUNDED,))
        low, high = (np.broadcast_to(end, part.size) for end in ends)
        is_bounded = _is_bounded(low, high)
        span = np.where(is_bounded, high - low, 255.0 if is_pixels else 1.0)
        is_centred = is_bounded & (low != 0)
        scales.append((1 + is_centred) / span)
        shifts.append(np.where(is_centred, -(low + high) / span, 0.0))
    scale, shift = np.concatenate(scales), np.concatenate(shifts)
    plain = 1 / 255 if spaces.frame_dtype == "uint8" else 1
    if (scale == plain).all() and not shift.any():
        return None
    return _floats(scale).view(spaces.frame_shape), _floats(shift).view(spaces.frame_shape)


def action_scaling(bounds: Bounds) -> tuple[Tensor, Tensor]:
    """The middle of each action's range, and half its width. An open range counts as 2 wide."""
    low, high = np.array(bounds)
    is_bounded = _is_bounded(low, high)
    middle = np.where(is_bounded, (low + high) / 2, np.clip(0, low + 1, high - 1))
    return _floats(middle), _floats(np.where(is_bounded, (high - low) / 2, 1))


def _is_bounded(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low < high) & (high - low <= _WIDEST)


def _floats(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
