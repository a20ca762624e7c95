"""Simulators that Python steps one by one, which can therefore be split among processes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from levelfleet.core.spaces import Spaces
from levelfleet.envs.base import BatchedEnv, RawStep
from levelfleet.spec.envs import EnvSpec

# A message to or from another process is one of these letters, then JSON, arrays or a snapshot.
CODE, OPEN, RESET, STEP = b"c", b"o", b"r", b"s"
DONE, FAILED, TASK_ERROR = b"d", b"f", b"h"


class SlotGroup(ABC):
    """Some slots, made from a spec and a seed for each. They share no stream and know no levels."""

    @staticmethod
    def origin(spec: Any) -> str:
        """Two processes make the same simulator from the spec if they agree on this."""
        return ""

    @abstractmethod
    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        """The first frames of these slots, which are in rising order."""

    def start_step(self, actions: np.ndarray) -> None:  # noqa: B027
        """A group that steps in the background starts here, and `step` waits for it."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> RawStep: ...

    @abstractmethod
    def close(self) -> None: ...


class GroupedEnv(BatchedEnv):
    """Its `_open` makes `_group`, with `open_group`."""

    _group: SlotGroup

    def _seed(self, level: int) -> int:
        """What the group is given to start this level."""
        return level

    def _reset(self, slots: list[int]) -> np.ndarray:
        return self._group.reset(slots, [self._seed(int(self.levels[slot])) for slot in slots])

    def _start_step(self, actions: np.ndarray) -> None:
        self._group.start_step(actions)

    def _step(self, actions: np.ndarray) -> RawStep:
        return self._group.step(actions)

    def _close(self) -> None:
        self._group.close()


def action_dtype(spaces: Spaces) -> np.dtype[Any]:
    return np.dtype(np.float64 if spaces.bounds else np.int64)


def step_dtype(spec: EnvSpec) -> np.dtype[Any]:
    """One slot's row of a `RawStep`."""
    spaces = spec.spaces
    columns: list[Any] = [("frames", spaces.frame_dtype, spaces.packed_shape), ("rewards", float)]
    columns += [(flag, bool) for flag in ("terminated", "truncated", "completed", "life_lost")]
    columns += [("info", float, (len(spec.logged_info),))] if spec.logged_info else []
    columns += [("game_rewards", float)] if spec.wrappers else []
    return np.dtype(columns + ([("levels", np.int32)] if spec.reports_levels else []))
