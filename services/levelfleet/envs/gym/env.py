"""Gymnasium envs. A level is a reset seed."""

import math
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from levelfleet.code.names import CodeError
from levelfleet.core.actions import to_env
from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.levels import UNSEEDED
from levelfleet.core.masks import MASK_KEY, pack
from levelfleet.core.spaces import Spaces
from levelfleet.envs.base import KeyBindings, RawStep
from levelfleet.envs.gym import ids
from levelfleet.envs.gym.checked import CheckedEnv
from levelfleet.envs.gym.frames import to_frames, unstructured
from levelfleet.envs.gym.masks import UNEXPECTED, MaskReader
from levelfleet.envs.gym.spec import is_minigrid
from levelfleet.envs.processes.groups import GroupedEnv, SlotGroup
from levelfleet.envs.processes.pool import open_group
from levelfleet.spec.envs import EnvSpec


def is_completed(spec: EnvSpec, reward: float, terminated: bool, info: Mapping[str, Any]) -> bool:
    return terminated and reward > 0 if is_minigrid(spec.game) else bool(info.get("is_success"))


def each_action(spaces: Spaces, actions: np.ndarray) -> list[Any]:
    """Ours, as envs take them: Discrete ones as Python's integers, and all others as arrays."""
    if not spaces.action_row:
        return (actions + spaces.first_action).tolist()
    played = to_env(spaces, actions)
    return [played[row, ...] for row in range(len(played))]


class GymGroup(SlotGroup):
    def __init__(self, spec: EnvSpec, seeds: Sequence[int], renders: bool = False) -> None:
        self._spec, self.spaces = spec, spec.spaces
        self._slots = [CheckedEnv(self._name(), partial(self._make, s, renders), s) for s in seeds]
        self.envs = [slot.env for slot in self._slots]
        self._closers = [weakref.finalize(self, env.close) for env in self.envs]
        if isinstance(self.envs[0].observation_space, Box):  # another family's come flat
            self.spaces = unstructured(self.spaces)
        for slot in self._slots if self.spaces.mask else ():
            slot.masks = MaskReader(slot.env, self.spaces)
        self._watches_info = spec.seeks_masks and not (self.spaces.mask or self.spaces.bounds)

    @staticmethod
    def origin(spec: EnvSpec) -> str:
        return ids.registration(spec.game)

    def _name(self) -> str:
        return self._spec.id

    def _make(self, seed: int, renders: bool) -> Any:
        return ids.single_env(self._spec, renders)

    def shown(self) -> Any:
        """The env that draws the first slot."""
        return self.envs[0]

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        frames = self._frames_of(list(map(self._start, slots, seeds)))
        return self._with_masks(frames, [self._slots[slot] for slot in slots], [False] * len(slots))

    def _start(self, slot: int, seed: int) -> Any:
        return self._slots[slot].reset(seed)

    def close(self) -> None:
        self.envs.clear()
        self._slots.clear()
        for close in self._closers:
            close()

    def step(self, actions: np.ndarray) -> RawStep:
        steps = map(CheckedEnv.step, self._slots, each_action(self.spaces, actions))
        observations, *columns, infos = zip(*steps, strict=True)
        rewards, terminated, truncated = map(np.array, columns, (float, bool, bool))
        frames, names = self._last_frames(observations, terminated), self._spec.logged_info
        frames = self._with_masks(frames, self._slots, terminated | truncated)
        logged = np.array([[self._number(i, n) for n in names] for i in infos]) if names else None
        return self._outcome(RawStep(frames, rewards, terminated, truncated, info=logged), infos)

    def _with_masks(self, frames: np.ndarray, slots: list[CheckedEnv], ended: Any) -> np.ndarray:
        """An episode's last step needs no mask."""
        if not self.spaces.mask:
            if self._watches_info and any(MASK_KEY in slot.info for slot in slots):
                raise CodeError(f"{self._name()}: {UNEXPECTED}")
            return frames
        masks = np.ones((len(slots), self.spaces.actions), bool)
        for row, slot in enumerate(slots):
            if slot.masks and not (ended[row] and slot.mask is None):
                try:
                    masks[row] = slot.masks.checked(slot.mask)
                except ValueError as error:
                    raise CodeError(f"{self._name()}: {error}") from None
        return pack(frames, masks)

    def _outcome(self, raw: RawStep, infos: Sequence[Any]) -> RawStep:
        completed = map(partial(is_completed, self._spec), raw.rewards, raw.terminated, infos)
        levels = np.array([slot.level for slot in self._slots], np.int32)
        return raw._replace(completed=np.fromiter(completed, bool), levels=levels)

    def _last_frames(self, observations: Sequence[Any], terminated: np.ndarray) -> np.ndarray:
        """Nothing acts on a terminal observation, so one that does not fit is left blank."""
        with suppress(TaskError):
            return self._frames_of(observations)
        frames = np.zeros((len(observations), *self.spaces.frame_shape), self.spaces.frame_dtype)
        for slot, observation in enumerate(observations):
            with suppress(TaskError) if terminated[slot] else nullcontext():
                frames[slot] = self._frames_of([observation])[0]
        return frames

    def _frames_of(self, observations: Sequence[Any]) -> np.ndarray:
        try:
            return to_frames(self.spaces, list(observations))
        except ValueError as error:
            raise self._misfit(error) from None

    def _misfit(self, error: ValueError) -> Exception:
        return TaskError(f"{self._name()}: {error}")

    def _number(self, info: Mapping[str, Any], name: str) -> float:
        try:
            return float(np.asarray(info.get(name, math.nan)).item())
        except (TypeError, ValueError):
            raise TaskError(f"env.info: {name} is {info[name]!r:.60}, not a number") from None


class GymEnv(GroupedEnv):
    group_class = GymGroup

    def _open(self, rng: np.random.Generator) -> None:
        self._rng = rng
        # For what a constructor draws. A second stream leaves the seeds of episodes as they are.
        spare = rng.spawn(1)[0].integers(2**31 - 1, size=self.slots)
        seeds = np.where(self.levels == UNSEEDED, spare, self.levels).tolist()
        if not self.renders:
            self._group = open_group(self.group_class, self.spec, seeds, self.cores)
            return
        try:
            self._group = group = self.group_class(self.spec, seeds, renders=True)
        except CodeError:
            raise
        except (TypeError, ValueError, AssertionError) as error:
            raise self._cannot_draw() from error
        self._shown = group.shown()

    def _reset(self, slots: list[int]) -> np.ndarray:
        frames = super()._reset(slots)
        if self.renders:
            self.render_fps = float(self._shown.metadata.get("render_fps") or self.render_fps)
        return frames

    def _seed(self, level: int) -> int:
        return int(self._rng.integers(2**31 - 1)) if level == UNSEEDED else level

    def key_bindings(self) -> KeyBindings:
        if self.spaces.action_row or not is_minigrid(self.spec.game):
            return super().key_bindings()
        if self.spaces.actions == 4:  # LavaMap's
            return {"left": 0, "right": 1, "up": 2, "down": 3}, "arrows move"
        keys = ("left", "right", "up", "g", "d", "space", "e")[: self.spaces.actions]
        return {key: n for n, key in enumerate(keys)}, "arrows move, G gets, D drops, Space toggles"

    def render(self) -> np.ndarray:
        try:
            picture = self._shown.render()
        except Exception as error:
            raise self._cannot_draw(f": {error}") from error
        if getattr(picture, "ndim", None) != 3:
            raise self._cannot_draw()
        return np.asarray(picture, np.uint8)

    def _cannot_draw(self, reason: str = "") -> BadInput:
        return BadInput(f"{self.spec.id} cannot draw itself with render_mode rgb_array{reason}")
