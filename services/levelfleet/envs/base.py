"""One batched interface over every simulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.spaces import Spaces
from levelfleet.spec.envs import EnvSpec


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
    levels: np.ndarray | None = None
    """Those that the simulator says it plays, or a negative number where it does not say."""


@dataclass(slots=True)
class Step:
    """One step of every slot. All of it describes the episodes that the actions were played in."""

    levels: np.ndarray
    reported_levels: np.ndarray | None
    """Where an env takes a level for a mere seed: those that it says it plays, or else -1."""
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
    The number of `cores` changes no result. Only the calling thread ever calls `next_level`.
    """

    def __init__(
        self, spec: EnvSpec, slots: int, next_level: Callable[[int], int], seed: int, cores: int = 1
    ) -> None:
        if cores < 1:
            raise ValueError(f"cores must be at least 1, not {cores}")
        self.slots, self._spec, self._cores = slots, spec, cores
        self._step_cap = spec.max_episode_steps
        self._next_level = next_level
        self._lengths = np.zeros(slots, np.int64)
        self._returns = np.zeros(slots, np.float64)
        self._state = "ready"
        self.levels = np.array([next_level(slot) for slot in range(slots)], np.int32)
        self.spaces = self._open(np.random.default_rng(seed))
        self._known_actions = frozenset(range(self.spaces.actions))
        try:
            self.frames = np.array(self._begin(list(range(slots)), np.zeros(slots, bool)))
        except BaseException:
            self.close()
            raise

    def step(self, actions: np.ndarray) -> Step:
        self.send(actions)
        return self.receive()

    def send(self, actions: np.ndarray) -> None:
        """Starts a step. With several cores, it returns without waiting. `actions` is not kept."""
        if self._state != "ready":
            raise RuntimeError(f"cannot start a step of an env that is {self._state}")
        # Procgen plays any number unchecked, and ale-py hangs.
        if not self.spaces.bounds and not (
            actions.shape == (self.slots,) and self._known_actions.issuperset(actions.tolist())
        ):
            raise ValueError(f"expected {self.slots} actions below {self.spaces.actions}")
        self._lengths = self._lengths + 1
        self._state = "broken"  # and stays so, if the simulator raises
        self._send(actions)
        self._state = "stepping"

    def receive(self, into: np.ndarray | None = None) -> Step:
        """Ends the step that `send` started.

        A caller that keeps every frame saves a copy by giving the room for them: `into` becomes
        `frames`. It may be strided, and must stay as it is until the next step has ended.
        """
        if self._state != "stepping":
            raise RuntimeError(f"no step was started: the env is {self._state}")
        self._state = "broken"
        frames, rewards, terminated, timed_out, completed, life_lost, info, said = self._receive()
        ended = finished = terminated | timed_out
        if self._step_cap:
            ended = finished | (self._lengths >= self._step_cap)
        slots = ended.nonzero()[0].tolist()
        self._returns = self._returns + rewards
        if into is None:
            self.frames = frames.copy()
        else:
            self.frames, into[:] = into, frames
        step = Step(
            levels=self.levels,
            reported_levels=said,
            rewards=rewards.astype(np.float32, copy=False),
            ended=ended,
            truncated=ended ^ terminated,
            completed=completed,
            life_lost=life_lost,
            last_frames=frames.copy() if slots else self.frames,
            returns=self._returns,
            lengths=self._lengths,
            info=info,
        )
        if slots:
            self._start_episodes(slots, finished)
        self._state = "ready"
        return step

    def _start_episodes(self, slots: list[int], finished: np.ndarray) -> None:
        self._lengths, self._returns = self._lengths.copy(), self._returns.copy()
        self.levels = self.levels.copy()
        for slot in slots:
            self._lengths[slot] = self._returns[slot] = 0
            self.levels[slot] = self._next_level(slot)
        for slot, frame in zip(slots, self._begin(slots, finished), strict=True):
            self.frames[slot] = frame

    def close(self) -> None:
        """Frees the simulator, with its threads and processes, even in the middle of a step."""
        if self._state != "closed":
            self._state = "closed"
            self._close()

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
            "frames": np.ascontiguousarray(self.frames),
            "levels": self.levels,
            "lengths": self._lengths,
            "returns": self._returns,
        }

    @abstractmethod
    def _open(self, rng: np.random.Generator) -> Spaces:
        """Makes the simulator. `rng` seeds the slots whose level is `UNSEEDED`."""

    @abstractmethod
    def _begin(self, slots: list[int], finished: np.ndarray) -> Sequence[np.ndarray] | np.ndarray:
        """Starts `self.levels` in these slots, and returns their frames.

        `finished` marks, among all slots, those whose episode the simulator itself has just ended.
        """

    @abstractmethod
    def _send(self, actions: np.ndarray) -> None: ...

    @abstractmethod
    def _receive(self) -> Outcome:
        """Its frames may be the simulator's own buffer. The other arrays are given away."""

    @abstractmethod
    def _close(self) -> None: ...
