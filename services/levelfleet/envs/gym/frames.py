"""Turns observations into frames. Dict, tuple and discrete ones become flat."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from levelfleet.core.masks import FLAT_KEY
from levelfleet.core.spaces import Field, Spaces


def to_frames(spaces: Spaces, observations: Any) -> np.ndarray:
    """From a list of observations, or from one structure of batches, as a vector env gives.

    Raises a `ValueError` that names the field which does not fit its space.
    """
    if spaces.fields:
        return np.concatenate([_columns(field, observations) for field in spaces.fields], axis=1)
    values = _values(Field(spaces.frame_path, spaces.frame_shape), observations)
    if spaces.frame_dtype == "uint8" and values.dtype != np.uint8:
        low, high = values.min(), values.max()
        if low < 0 or high > 255 or (high <= 1 and (values % 1).any()):
            raise ValueError(f"the observation runs from {low} to {high}, but its space is uint8")
    return values.astype(spaces.frame_dtype, copy=False)


def frames_from_user(spaces: Spaces, observations: Any) -> np.ndarray:
    """Structured observations may also come flat, as replays and `gymnasium_env` hold them."""
    if spaces.mask == "observation" and (beside := _beside_masks(observations)) is not None:
        observations = beside if beside.shape[1:] == spaces.frame_shape else observations
    is_listed = isinstance(observations, list) and len(observations) > 0
    first = observations[0] if is_listed else observations
    is_frames = isinstance(first, np.ndarray) and (first.dtype.kind == "f" or not spaces.fields)
    is_flat = is_frames and first.shape[not is_listed :] == spaces.frame_shape
    return to_frames(unstructured(spaces) if is_flat else spaces, observations)


def unstructured(spaces: Spaces) -> Spaces:
    """For observations that are frames already."""
    return replace(spaces, fields=(), frame_path=())


def _beside_masks(observations: Any) -> np.ndarray | None:
    """The frames of a list or a batch of dicts, if those are as `gymnasium_env` gives them."""
    rows = observations if isinstance(observations, list) else [observations]
    found = [row.get(FLAT_KEY) if isinstance(row, Mapping) else None for row in rows]
    if not (found and all(isinstance(each, np.ndarray) for each in found)):
        return None
    return np.array(found) if rows is observations else found[0]


def _columns(field: Field, observations: Any) -> np.ndarray:
    values = _values(field, observations)
    if field.classes:
        classes = np.arange(field.classes) + field.first_class
        is_class = values[..., None] == classes
        if len(strays := values[~is_class.any(axis=-1)]):
            span = f"{classes[0]} to {classes[-1]}"
            raise ValueError(f"{_name(field)} is {strays[0]}, but its space has {span}")
        values = is_class
    return values.reshape(len(values), field.size).astype(np.float32, copy=False)


def _values(field: Field, observations: Any) -> np.ndarray:
    """[n, *the field's shape], and finite."""
    if isinstance(observations, list):
        values = np.array([_fitted(field, _numbers(field, each)) for each in observations])
    else:
        values = _fitted(field, _numbers(field, observations), is_batch=True)
    if values.dtype.kind == "f" and not np.abs(values).max(initial=0) <= np.finfo(np.float32).max:
        raise ValueError(f"{_name(field)} holds NaN or infinity")
    return values


def _numbers(field: Field, observation: Any) -> np.ndarray:
    try:
        value = reduce(getitem, field.path, observation)
    except (LookupError, TypeError):
        raise ValueError(f"{_name(field)} is missing") from None
    try:
        numbers = np.asarray(value)
        return numbers if numbers.dtype.kind in "biuf" else numbers.astype(np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{_name(field)} is {value!r:.60}, not an array of numbers") from None


def _fitted(field: Field, numbers: np.ndarray, is_batch: bool = False) -> np.ndarray:
    """Axes of length 1 may be missing or extra, as that leaves no doubt."""
    batch, shape = (numbers.shape[:1], numbers.shape[1:]) if is_batch else ((), numbers.shape)
    if is_batch and not (batch and _long_axes(shape) == _long_axes(field.shape)):
        raise ValueError(f"{_name(field)} must be a batch of {field.shape}, not {numbers.shape}")
    if shape != field.shape and _long_axes(shape) != _long_axes(field.shape):
        raise ValueError(f"{_name(field)} has the shape {shape}, but its space has {field.shape}")
    return numbers.reshape(batch + field.shape)


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _name(field: Field) -> str:
    return f"the observation's {field.name}" if field.path else "the observation"
