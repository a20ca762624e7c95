"""One batched interface over every simulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from levelfleet.spaces import Spaces
from levelfleet.spec.envs import EnvSpec

Arrays = dict[str, np.ndarray]
UNSEEDED = -1
"""The level of an episode that continues its slot's random stream instead of seeding it."""


class Outcome(NamedTuple):
    """What a simulator says about one step of every slot."""

    frames: np.ndarray
    """For a slot that ended, the last frame that the episode showed."""
    rewards: np.ndarray
    terminated: np.ndarray
    timed_out: np.ndarray
    completed: np.ndarray
    life_lost: np.ndarray
    info: np.ndarray | None = None
    """[slots, the fields that are logged], with NaN where a step lacks one."""


@dataclass(frozen=True)
class Step:
    """One step of every slot. All of it describes the episodes that the actions were played in."""

    levels: np.ndarray
    rewards: np.ndarray
    """As the game gives them: never clipped or scaled."""
    ended: np.ndarray
    truncated: np.ndarray
    """The episode ended at a time limit, and not by the rules of the game."""
    completed: np.ndarray
    life_lost: np.ndarray
    last_frames: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    info: np.ndarray | None


class BatchedEnv(ABC):
    """Slots that play side by side. When an episode ends, its slot starts `next_level(slot)`.

    `frames` always shows what the next action will be played on, and is never changed in place.
    """

    def __init__(
        self, spec: EnvSpec, slots: int, next_level: Callable[[int], int], seed: int
    ) -> None:
        self.slots = slots
        self._step_cap = spec.max_episode_steps or np.inf
        self._next_level = next_level
        self._lengths = np.zeros(slots, np.int64)
        self._returns = np.zeros(slots, np.float64)
        self.levels = np.array([next_level(slot) for slot in range(slots)], np.int32)
        self.spaces = self._open(np.random.default_rng(seed))
        self.frames = self._begin(np.ones(slots, bool), np.zeros(slots, bool))

    def step(self, actions: np.ndarray) -> Step:
        self.send(actions)
        return self.receive()

    def send(self, actions: np.ndarray) -> None:
        """Starts a step. With several cores, it returns without waiting. `actions` is not kept."""
        # Procgen plays any number unchecked, and ale-py hangs.
        if not self.spaces.bounds and not (
            actions.shape == (self.slots,)
            and 0 <= actions.min() <= actions.max() < self.spaces.actions
        ):
            raise ValueError(f"expected {self.slots} actions below {self.spaces.actions}")
        self._lengths = self._lengths + 1
        self._actions = actions.copy()

    def receive(self) -> Step:
        """Ends the step that `send` started."""
        outcome = self._advance(self._actions)
        self._returns = self._returns + outcome.rewards
        truncated = (outcome.timed_out | (self._lengths >= self._step_cap)) & ~outcome.terminated
        ended = outcome.terminated | truncated
        step = Step(
            levels=self.levels,
            rewards=outcome.rewards.astype(np.float32),
            ended=ended,
            truncated=truncated,
            completed=outcome.completed,
            life_lost=outcome.life_lost,
            last_frames=outcome.frames,
            returns=self._returns,
            lengths=self._lengths,
            info=outcome.info,
        )
        self.frames = outcome.frames
        if ended.any():
            self._lengths = np.where(ended, 0, self._lengths)
            self._returns = np.where(ended, 0.0, self._returns)
            self.levels = self.levels.copy()
            self.levels[ended] = [self._next_level(slot) for slot in np.flatnonzero(ended)]
            started = self._begin(ended, outcome.terminated | outcome.timed_out)
            self.frames = outcome.frames.copy()
            self.frames[ended] = started[ended]
        return step

    def close(self) -> None:  # noqa: B027
        """Frees the simulator, with its threads and processes."""

    def begin_rollout(self, rng: np.random.Generator, sequence: int) -> None:  # noqa: B027
        """An env that draws at random takes the rollout's stream, and so has none to save."""

    def save(self) -> Arrays | None:
        """All that `restore` needs, or None where the simulator cannot be saved."""
        return None

    def restore(self, saved: Arrays) -> None:
        self.frames, self.levels = saved["frames"], saved["levels"]
        self._lengths, self._returns = saved["lengths"], saved["returns"]

    def _bookkeeping(self) -> Arrays:
        return {
            "frames": self.frames,
            "levels": self.levels,
            "lengths": self._lengths,
            "returns": self._returns,
        }

    @abstractmethod
    def _open(self, rng: np.random.Generator) -> Spaces:
        """Makes the simulator. `rng` seeds the slots whose level is `UNSEEDED`."""

    @abstractmethod
    def _begin(self, slots: np.ndarray, finished: np.ndarray) -> np.ndarray:
        """Starts `self.levels` in the masked slots, and returns a frame for every slot.

        `finished` marks the slots whose episode the simulator itself has just ended.
        """

    @abstractmethod
    def _advance(self, actions: np.ndarray) -> Outcome: ...
