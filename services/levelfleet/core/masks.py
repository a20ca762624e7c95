"""Action masks, which travel within frames, so that whatever keeps a frame has its mask too.

A packed frame is flat, and ends in one value for each action. That is 1 if the action is illegal,
so a blank frame allows all.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from levelfleet.core.actions import action_dtype, best_actions, by_choice
from levelfleet.core.spaces import Spaces

MASK_KEY = "action_mask"
FLAT_KEY = "observations"
"""In a dict with a mask, this holds an observation that has no key of its own, as in RLlib."""


def pack(frames: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """From [n, *frame_shape] and [n, actions], which is true where an action is legal."""
    if masks is None:
        return frames
    return np.concatenate([frames.reshape(len(frames), -1), ~masks], axis=1, dtype=frames.dtype)


def frames_in(spaces: Spaces, packed: np.ndarray) -> np.ndarray:
    if not spaces.mask:
        return packed
    return packed[..., : -spaces.actions].reshape(*packed.shape[:-1], *spaces.frame_shape)


def masks_in(spaces: Spaces, packed: np.ndarray) -> np.ndarray:
    return packed[..., -spaces.actions :] == 0


def read_masks(spaces: Spaces, given: Any, count: int | None = None) -> np.ndarray:
    """One mask as [actions], or `count` as [count, actions]. Raises a `ValueError` for others.

    Each is flat, or is a tuple with a mask for each choice, as Gymnasium's `sample` takes it.
    """
    batch = () if count is None else (count,)
    if batch and isinstance(given, tuple):  # one for each env, unless each is a batch itself
        given = given if {getattr(each, "ndim", 1) for each in given} == {2} else list(given)
    try:
        masks = _flat(given, batch)
    except (TypeError, ValueError):
        wanted = "an array of flags" + f" with {count} rows" * bool(batch)
        raise ValueError(f"the action mask is {given!r:.60}, not {wanted}") from None
    if masks.shape[-1] != spaces.actions:
        wanted = "each value of each choice" if spaces.choices else "each action"
        raise ValueError(
            f"the action mask has {masks.shape[-1]} entries, but needs {spaces.actions}: one for "
            f"{wanted}"
        )
    if masks.dtype != bool and ((masks != 0) & (masks != 1)).any():
        raise ValueError("the action mask must hold 1 for a legal action, and 0 for any other")
    return masks.astype(bool, copy=False)


def _flat(given: Any, batch: tuple[int, ...]) -> np.ndarray:
    if batch and (isinstance(given, list) or getattr(given, "dtype", None) == np.object_):
        if len(given) != batch[0]:
            raise ValueError
        return np.array([_flat(each, ()) for each in given])
    if isinstance(given, tuple | list) and any(not np.isscalar(each) for each in given):
        return np.concatenate([_flat(each, batch) for each in given], axis=-1)
    if (masks := np.asarray(given)).dtype.kind not in "biuf":
        raise TypeError
    if batch not in ((), (1,), masks.shape[:1]):
        raise ValueError
    return masks.reshape(*batch, math.prod(masks.shape) // math.prod(batch))


def masks_of_observations(observations: Any) -> Any:
    """From a list of them, or from one dict of batches. None if they hold no masks."""
    if isinstance(observations, list):
        masks = list(map(masks_of_observations, observations))
        return None if any(mask is None for mask in masks) else masks
    return observations.get(MASK_KEY) if isinstance(observations, Mapping) else None


def observation_key(spaces: Spaces) -> str:
    """Where a frame lies beside its mask, in the dicts that we give to others."""
    return str(spaces.frame_path[0]) if len(spaces.frame_path) == 1 else FLAT_KEY


def dead_ends(spaces: Spaces, masks: np.ndarray) -> np.ndarray:
    """Which of these masks allow no action."""
    if not spaces.choices:
        return ~masks.any(axis=1)
    starts = np.cumsum((0, *spaces.choices[:-1]))
    return ~np.logical_or.reduceat(masks, starts, axis=1).all(axis=1)


def are_legal(spaces: Spaces, packed: np.ndarray, actions: np.ndarray) -> bool:
    """Whether the frames allow all of these actions, one for each."""
    if not spaces.mask:
        return True
    places = actions.reshape(len(packed), -1) + np.cumsum((0, *spaces.choices[:-1]))
    return bool(np.take_along_axis(masks_in(spaces, packed), places, axis=1).all())


def idle_actions(spaces: Spaces, packed: np.ndarray) -> np.ndarray:
    """For slots whose actions do not matter: zeros, or else the first that are legal."""
    if spaces.mask:
        return best_actions(spaces, masks_in(spaces, packed))
    return np.zeros((len(packed), *spaces.action_row), action_dtype(spaces))


def legal_values(spaces: Spaces, frame: np.ndarray) -> list[np.ndarray]:
    """Of each choice that makes up a discrete action."""
    mask = masks_in(spaces, frame) if spaces.mask else np.ones(spaces.actions, bool)
    return [np.flatnonzero(each) for each in by_choice(spaces, mask)]
