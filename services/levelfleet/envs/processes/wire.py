"""What an env and its worker processes say to each other: a letter, then JSON or bare arrays."""

from typing import Any

import numpy as np

from levelfleet.core.spaces import Spaces
from levelfleet.envs.gym.spec import GymSpec
from levelfleet.spec.envs import EnvSpec

OPEN, RESET, STEP = b"o", b"r", b"s"
DONE, FAILED, HOPELESS = b"d", b"f", b"h"
"""The last stands for a `TaskError`."""


def action_dtype(spaces: Spaces) -> np.dtype[Any]:
    return np.dtype(np.float64 if spaces.bounds else np.int64)


def outcome_dtype(spaces: Spaces, spec: EnvSpec) -> np.dtype[Any]:
    """One slot's row of an `Outcome`, in the order of its fields."""
    flags = ("terminated", "timed_out", "completed", "life_lost")
    told = [("info", np.float64, (len(spec.logged_info),)), ("levels", np.int32)]
    return np.dtype(
        [
            ("frames", spaces.frame_dtype, spaces.frame_shape),
            ("rewards", np.float64),
            *((flag, bool) for flag in flags),
            *(told if isinstance(spec, GymSpec) else []),
        ]
    )
