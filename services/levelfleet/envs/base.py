"""The simulator side of an env family. `spec/envs.py` has the other side."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.masks import dead_ends, masks_in
from levelfleet.spec.envs import EnvSpec

KeyBindings = tuple[dict[str, int], str]
"""The action for each combination of pygame's key names, as in "left up"; and a line of help."""


class RawStep(NamedTuple):
    """What a simulator says about one step of every slot."""

    frames: np.ndarray
    """For a slot that ended, the last frame that the episode showed."""
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray | None = None
    completed: np.ndarray | None = None
    life_lost: np.ndarray | None = None
    """Each of these flags may be None, for false in every slot."""
    info: np.ndarray | None = None
    """[slots, the fields that are logged], with NaN where a step lacks one."""
    levels: np.ndarray | None = None
    """Those that the simulator says it plays, or a negative number where it does not say."""
    game_rewards: np.ndarray | None = None
    """If wrappers have made `rewards`: the game's own."""


@dataclass(slots=True)
class Step:
    """One step of every slot. All of it describes the episodes that the actions were played in."""

    levels: np.ndarray
    reported_levels: np.ndarray | None
    """Where an env takes a level for a mere seed: those that it says it plays, or else -1."""
    rewards: np.ndarray
    """What the agent learns from: those of the outermost wrapper, or else the game's."""
    game_rewards: np.ndarray
    """As the game gives them, never clipped or scaled. They add up to `returns`."""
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
    Where the spaces have a mask, frames are packed with it, as in `core.masks`.
    The number of `cores` changes no result. Only the calling thread ever calls `next_level`.

    A family must write `_reset` and `_step`. This class counts returns and lengths, and applies
    `max_episode_steps`.
    """

    render_fps = 15.0
    can_shrink: ClassVar[bool] = False
    """Whether it has `keep(slots)`, with which an evaluation drops the slots that are done."""

    def __init__(
        self,
        spec: EnvSpec,
        slots: int,
        next_level: Callable[[int], int],
        seed: int,
        cores: int = 1,
        renders: bool = False,
    ) -> None:
        """`renders` says that `render` will be called, for a simulator that it would slow down."""
        if cores < 1:
            raise ValueError(f"cores must be at least 1, not {cores}")
        self.spec, self.spaces, self.slots, self.cores = spec, spec.spaces, slots, cores
        self.renders, self._next_level = renders, next_level
        self._lengths = np.zeros(slots, np.int64)
        self._returns = np.zeros(slots, np.float64)
        self._state = "ready"
        self.levels = np.array([next_level(slot) for slot in range(slots)], np.int32)
        self._open(np.random.default_rng(seed))
        self._known_actions = frozenset(range(self.spaces.actions))
        try:
            self.frames = np.array(self._reset(list(range(slots))))
            self._check_masks()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _reset(self, slots: list[int]) -> Sequence[np.ndarray] | np.ndarray:
        """Starts `self.levels[slot]` in each of these slots, and returns their first frames."""

    @abstractmethod
    def _step(self, actions: np.ndarray) -> RawStep:
        """Its frames may be the simulator's own buffer. The other arrays are given away."""

    def _open(self, rng: np.random.Generator) -> None:  # noqa: B027
        """Makes the simulator. `rng` seeds the slots whose level is `UNSEEDED`."""

    def _start_step(self, actions: np.ndarray) -> None:  # noqa: B027
        """A simulator that can step in the background starts here, and `_step` waits for it."""

    def _close(self) -> None:  # noqa: B027
        """Frees what `_open` made."""

    def _save(self) -> Arrays | None:
        """The simulator's state. Without one, episodes start afresh after a fault or a resume."""
        return None

    def _restore(self, saved: Arrays) -> None:  # noqa: B027
        """Takes back what `_save` gave."""

    def begin_rollout(self, rng: np.random.Generator, sequence: int) -> None:  # noqa: B027
        """An env that draws at random takes the rollout's stream, and so has none to save."""

    def render(self) -> np.ndarray:
        """The first slot as people see it, in RGB bytes. It is called only if `renders`."""
        if self.frames.dtype != np.uint8 or self.frames.shape[3:] != (3,):
            raise BadInput(f"{self.spec.id} cannot draw itself")
        return self.frames[0].copy()

    def key_bindings(self) -> KeyBindings:
        """For `levelfleet play`. With an action for no key at all, the game runs in real time."""
        if self.spaces.action_row:
            return {}, "these actions have no keys"
        count = self.spaces.actions
        digits = {str(action): action for action in range(min(count, 10))}
        return digits | {"left": 0, "right": count - 1}, "digits act; left is first, right last"

    def step(self, actions: np.ndarray) -> Step:
        self.send(actions)
        return self.receive()

    def send(self, actions: np.ndarray) -> None:
        """Starts a step. With several cores, it returns without waiting. `actions` is not kept."""
        if self._state != "ready":
            raise RuntimeError(f"cannot start a step of an env that is {self._state}")
        # Procgen plays any number unchecked, and ale-py hangs.
        if choices := self.spaces.choices:
            fits = actions.shape == (self.slots, len(choices))
            if not fits or ((actions < 0) | (actions >= choices)).any():
                raise ValueError(f"expected {self.slots} actions, with choices below {choices}")
        elif not self.spaces.bounds and not (
            actions.shape == (self.slots,) and self._known_actions.issuperset(actions.tolist())
        ):
            raise ValueError(f"expected {self.slots} actions below {self.spaces.actions}")
        self._lengths = self._lengths + 1
        self._state = "broken"  # and stays so, if the simulator raises
        self._actions = actions.copy()
        self._start_step(self._actions)
        self._state = "stepping"

    def receive(self, into: np.ndarray | None = None, starts_episodes: bool = True) -> Step:
        """Ends the step that `send` started.

        A caller that keeps every frame saves a copy by giving the room for them: `into` becomes
        `frames`. It may be strided, and must stay as it is until the next step has ended.
        Without `starts_episodes`, the caller starts them in the slots that have ended.
        """
        raw, never = self._await_step(), np.zeros(self.slots, bool)
        frames, rewards, terminated = raw[:3]
        ended = terminated | (never if raw.truncated is None else raw.truncated)
        if limit := self.spec.max_episode_steps:
            ended |= self._lengths >= limit
        slots = ended.nonzero()[0].tolist()
        game_rewards = rewards if raw.game_rewards is None else raw.game_rewards
        self._returns = self._returns + game_rewards
        if into is None:
            self.frames = frames.copy()
        else:
            self.frames, into[:] = into, frames
        step = Step(
            levels=self.levels,
            reported_levels=raw.levels,
            rewards=rewards.astype(np.float32, copy=False),
            game_rewards=game_rewards.astype(np.float32, copy=False),
            ended=ended,
            truncated=ended ^ terminated,
            completed=never if raw.completed is None else raw.completed,
            life_lost=never if raw.life_lost is None else raw.life_lost,
            last_frames=frames.copy() if slots else self.frames,
            returns=self._returns,
            lengths=self._lengths,
            info=raw.info,
        )
        if slots and starts_episodes:
            self.start_episodes(slots)
        if starts_episodes:
            self._check_masks(step)
        self._state = "ready"
        return step

    def _check_masks(self, step: Step | None = None) -> None:
        """An episode's last frame may allow no action. To estimate its value, all are allowed."""
        if not (spaces := self.spaces).mask:
            return
        if dead_ends(spaces, masks_in(spaces, self.frames)).any():
            raise TaskError(
                f"{self.spec.id}: the action mask allows no action, but the episode has not ended"
            )
        if step and step.last_frames is not self.frames:
            is_dead = dead_ends(spaces, masks_in(spaces, step.last_frames))
            step.last_frames[is_dead, -spaces.actions :] = 0

    def _await_step(self) -> RawStep:
        if self._state != "stepping":
            raise RuntimeError(f"no step was started: the env is {self._state}")
        self._state = "broken"
        return self._step(self._actions)

    def start_episodes(self, slots: list[int]) -> None:
        """It writes their first frames to `frames`."""
        self._lengths, self._returns = self._lengths.copy(), self._returns.copy()
        self.levels = self.levels.copy()
        for slot in slots:
            self._lengths[slot] = self._returns[slot] = 0
            self.levels[slot] = self._next_level(slot)
        for slot, frame in zip(slots, self._reset(slots), strict=True):
            self.frames[slot] = frame

    def close(self) -> None:
        """Frees the simulator, with its threads and processes, even in the middle of a step."""
        if self._state != "closed":
            self._state = "closed"
            self._close()

    def save(self) -> Arrays | None:
        """All that `restore` needs, or None where the simulator cannot be saved."""
        return None if (state := self._save()) is None else self._bookkeeping() | state

    def restore(self, saved: Arrays) -> None:
        self.frames, self.levels = saved["frames"], saved["levels"]
        self._lengths, self._returns = saved["lengths"], saved["returns"]
        self._restore(saved)

    def _bookkeeping(self) -> Arrays:
        return {
            "frames": np.ascontiguousarray(self.frames),
            "levels": self.levels,
            "lengths": self._lengths,
            "returns": self._returns,
        }


class StockSimulator(Protocol):
    """One level in the library's own, unmodified env. It is made from a spec and the level."""

    frame: np.ndarray
    initial_state: bytes
    """Its state before the first step."""
    max_length: int

    @property
    def completed(self) -> bool: ...
    def step(self, action: int) -> tuple[float, bool]: ...
    def restore(self, state: bytes) -> None: ...
    def close(self) -> None: ...
