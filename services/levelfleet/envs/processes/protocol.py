"""What an env and its worker processes say to each other: a letter, then JSON or bare arrays."""

from typing import Any

import numpy as np

from levelfleet.core.spaces import Spaces
from levelfleet.spec.envs import EnvSpec

OPEN, RESET, STEP = b"o", b"r", b"s"
DONE, FAILED, TASK_ERROR = b"d", b"f", b"h"


def action_dtype(spaces: Spaces) -> np.dtype[Any]:
    return np.dtype(np.float64 if spaces.bounds else np.int64)


def step_dtype(spec: EnvSpec) -> np.dtype[Any]:
    """One slot's row of an `RawStep`."""
    spaces = spec.spaces
    columns: list[Any] = [("frames", spaces.frame_dtype, spaces.frame_shape), ("rewards", float)]
    columns += [(flag, bool) for flag in ("terminated", "truncated", "completed", "life_lost")]
    columns += [("info", float, (len(spec.logged_info),))] if spec.logged_info else []
    return np.dtype(columns + ([("levels", np.int32)] if spec.reports_levels else []))
