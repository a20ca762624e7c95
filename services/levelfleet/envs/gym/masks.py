"""Finds an env's action masks, and reads them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from levelfleet.core.masks import MASK_KEY, masks_of_observations, read_masks
from levelfleet.core.spaces import Spaces
from levelfleet.envs.gym.layers import layers

SWITCH_OFF = "to do without masks, set env.action_masks: false"
UNEXPECTED = (
    f"its info has an {MASK_KEY} that was not foreseen; give one in each reset and step and set "
    "env.action_masks: true, or set that to false"
)
_MISSING = {
    "observation": f"the observation's {MASK_KEY} is missing",
    "method": "action_masks() returned None",
    "info": f"its info has no {MASK_KEY}, which each reset and step must give",
}


def mask_source(env: Any, observations: Any, info: Mapping[str, Any]) -> str:
    """As `Spaces.mask`. `observations` is the env's space of them."""
    if isinstance(observations, Dict) and MASK_KEY in observations.keys():  # noqa: SIM118
        return "observation"
    return "method" if _method(env) else "info" * (MASK_KEY in info)


def _method(env: Any) -> Callable[[], Any] | None:
    found = (getattr(layer, "action_masks", None) for layer in layers(env))
    return next(filter(callable, found), None)


class MaskReader:
    """For one env, or for a vector env of `count`."""

    def __init__(self, env: Any, spaces: Spaces, count: int | None = None) -> None:
        space = env.observation_space if count is None else env.single_observation_space
        self._source, self._method = mask_source(env, space, {}) or "info", _method(env)
        self._spaces, self._count = spaces, count

    def find(self, observation: Any, info: Mapping[str, Any]) -> Any:
        """What the env says now, which may be anything."""
        if self._source == "observation":
            return masks_of_observations(observation)
        return self._method() if self._method else info.get(MASK_KEY)

    def checked(self, found: Any) -> np.ndarray:
        """Raises a `ValueError` if it is no mask."""
        try:
            if found is None:
                raise ValueError(_MISSING[self._source])
            return read_masks(self._spaces, found, self._count)
        except ValueError as error:
            raise ValueError(f"{error}; {SWITCH_OFF}") from None
