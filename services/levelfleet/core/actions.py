"""Our actions are flat and counted from 0. An env has them in the shape and type of its space."""

from typing import Any

import numpy as np

from levelfleet.core.spaces import Spaces


def action_dtype(spaces: Spaces) -> str:
    """That of our actions, as they are recorded."""
    return "float32" if spaces.bounds else "int32"


def to_env(spaces: Spaces, actions: np.ndarray) -> np.ndarray:
    """A batch of our actions as the env takes them. Continuous ones are clipped."""
    own = actions.clip(*spaces.bounds) if spaces.bounds else actions + np.array(spaces.firsts)
    return own.astype(spaces.own_dtype).reshape(len(actions), *spaces.own_shape)


def from_env(spaces: Spaces, actions: Any, count: int) -> np.ndarray:
    """So many of the env's own actions, as ours."""
    flat = np.asarray(actions).reshape(count, *spaces.action_row)
    if spaces.bounds or not (spaces.choices or spaces.first_action):
        return flat
    return flat.astype(np.int64) - spaces.firsts


def by_choice(spaces: Spaces, values: np.ndarray) -> list[np.ndarray]:
    """Splits [..., actions] into the entries of each choice that makes up an action."""
    return np.split(values, np.cumsum(spaces.choices[:-1], dtype=int), axis=-1)


def best_actions(spaces: Spaces, scores: np.ndarray) -> np.ndarray:
    """From [n, actions]. Given masks, these are the first legal actions."""
    best = np.stack([each.argmax(axis=1) for each in by_choice(spaces, scores)], axis=1)
    return best.reshape(len(scores), *spaces.action_row).astype(np.int32)
