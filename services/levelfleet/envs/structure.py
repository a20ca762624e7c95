"""Turns dict, tuple and discrete observations into flat frames."""

from collections.abc import Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from levelfleet.spaces import Field


def flatten(fields: Sequence[Field], observations: Any) -> np.ndarray:
    """From a list of observations, or from one structure of batches, as a vector env gives."""
    columns = []
    for field in fields:
        if isinstance(observations, list):
            values = np.array([reduce(getitem, field.path, each) for each in observations])
        else:
            values = np.asarray(reduce(getitem, field.path, observations))
        if not values.ndim or values.shape[1:] != field.shape:
            name = ".".join(map(str, field.path)) or "the observation"
            raise ValueError(f"{name} must be a batch of {field.shape}, not {values.shape}")
        if field.classes:
            values = values[..., None] - field.first_class == np.arange(field.classes)
        columns.append(values.reshape(len(values), field.size))
    return np.concatenate(columns, axis=1, dtype=np.float32)
