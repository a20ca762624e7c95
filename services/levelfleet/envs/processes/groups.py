"""Simulators that Python steps one by one, which can therefore be split among processes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from levelfleet.core.spaces import Spaces
from levelfleet.envs.base import BatchedEnv, Outcome


class Group(ABC):
    """Some slots. They know nothing of levels, and draw nothing from a stream that they share."""

    spaces: Spaces

    @abstractmethod
    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        """The first frames of these slots, which are in rising order."""

    @abstractmethod
    def send(self, actions: np.ndarray) -> None: ...

    @abstractmethod
    def receive(self) -> Outcome: ...

    @abstractmethod
    def close(self) -> None: ...


class InlineGroup(Group):
    """Steps in the calling thread."""

    @abstractmethod
    def __init__(self, spec: Any, seeds: Sequence[int]) -> None:
        """One slot for each seed."""

    @staticmethod
    def origin(spec: Any) -> str:
        """Two processes make the same simulator from the spec if they agree on this."""
        return ""

    @abstractmethod
    def step(self, actions: np.ndarray) -> Outcome: ...

    def send(self, actions: np.ndarray) -> None:
        self._outcome = self.step(actions)

    def receive(self) -> Outcome:
        return self._outcome


class GroupedEnv(BatchedEnv):
    _group: Group

    @abstractmethod
    def _seed(self, level: int) -> int:
        """What the group is given to start this level."""

    def _begin(self, slots: list[int], finished: np.ndarray) -> np.ndarray:
        return self._group.reset(slots, [self._seed(int(self.levels[slot])) for slot in slots])

    def _send(self, actions: np.ndarray) -> None:
        self._group.send(actions)

    def _receive(self) -> Outcome:
        return self._group.receive()

    def _close(self) -> None:
        self._group.close()
