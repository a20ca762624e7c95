"""Gymnasium envs. A level is a reset seed."""

import math
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.levels import UNSEEDED
from levelfleet.envs.base import KeyBindings, RawStep
from levelfleet.envs.gym import ids
from levelfleet.envs.gym.checked import CheckedEnv
from levelfleet.envs.gym.frames import to_frames
from levelfleet.envs.gym.spec import GymSpec, is_minigrid
from levelfleet.envs.processes.groups import GroupedEnv, SlotGroup
from levelfleet.envs.processes.pool import open_group


class GymEnv(GroupedEnv):
    spec: GymSpec

    def _open(self, rng: np.random.Generator) -> None:
        self._rng = rng
        # For what a constructor draws. A second stream leaves the seeds of episodes as they are.
        spare = rng.spawn(1)[0].integers(2**31 - 1, size=self.slots)
        seeds = np.where(self.levels == UNSEEDED, spare, self.levels).tolist()
        if not self.renders:
            self._group = open_group(GymGroup, self.spec, seeds, self.cores)
            return
        options = self.spec.options | {"render_mode": "rgb_array"}
        try:
            self._group = group = GymGroup(self.spec.model_copy(update={"options": options}), seeds)
        except (TypeError, ValueError, AssertionError):
            raise self._cannot_draw() from None
        self._shown = group.envs[0]
        self.render_fps = float(self._shown.metadata.get("render_fps") or self.render_fps)

    def _seed(self, level: int) -> int:
        return int(self._rng.integers(2**31 - 1)) if level == UNSEEDED else level

    def key_bindings(self) -> KeyBindings:
        if self.spaces.bounds or not is_minigrid(self.spec.game):
            return super().key_bindings()
        keys = ("left", "right", "up", "g", "d", "space", "e")[: self.spaces.actions]
        return {key: n for n, key in enumerate(keys)}, "arrows move, G gets, D drops, Space toggles"

    def render(self) -> np.ndarray:
        try:
            picture = self._shown.render()
        except Exception as error:
            raise self._cannot_draw(f": {error}") from None
        if getattr(picture, "ndim", None) != 3:
            raise self._cannot_draw()
        return np.asarray(picture, np.uint8)

    def _cannot_draw(self, reason: str = "") -> BadInput:
        return BadInput(f"{self.spec.id} cannot draw itself with render_mode rgb_array{reason}")


class GymGroup(SlotGroup):
    def __init__(self, spec: GymSpec, seeds: Sequence[int]) -> None:
        self._spec, self.spaces = spec, spec.spaces
        self._is_minigrid = is_minigrid(spec.game)
        options = {"max_episode_steps": spec.max_episode_steps} | spec.options
        make = partial(ids.make, spec.game, options)
        self._slots = [CheckedEnv(spec.id, make, seed) for seed in seeds]
        self.envs = [slot.env for slot in self._slots]
        self._closers = [weakref.finalize(self, env.close) for env in self.envs]

    @staticmethod
    def origin(spec: GymSpec) -> str:
        return ids.registration(spec.game)

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        starts = zip(slots, seeds, strict=True)
        return self._frames_of([self._slots[slot].reset(seed) for slot, seed in starts])

    def close(self) -> None:
        self.envs.clear()
        self._slots.clear()
        for close in self._closers:
            close()

    def step(self, actions: np.ndarray) -> RawStep:
        space = self.envs[0].action_space
        if self.spaces.bounds:
            played = actions.clip(*self.spaces.bounds).astype(space.dtype).reshape(-1, *space.shape)
        else:
            played = (actions + space.start).tolist()
        steps = [slot.step(action) for slot, action in zip(self._slots, played, strict=True)]
        observations, *columns, infos = zip(*steps, strict=True)
        rewards, terminated, truncated = map(np.array, columns, (float, bool, bool))
        if self._is_minigrid:
            completed = terminated & (rewards > 0)
        else:
            completed = np.array([bool(info.get("is_success")) for info in infos])
        frames, names = self._last_frames(observations, terminated), self._spec.info
        logged = np.array([[self._number(i, n) for n in names] for i in infos]) if names else None
        levels = np.array([slot.level for slot in self._slots], np.int32)
        return RawStep(frames, rewards, terminated, truncated, completed, None, logged, levels)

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
            raise TaskError(f"{self._spec.id}: {error}") from None

    def _number(self, info: Mapping[str, Any], name: str) -> float:
        try:
            return float(np.asarray(info.get(name, math.nan)).item())
        except (TypeError, ValueError):
            raise TaskError(f"env.info: {name} is {info[name]!r:.60}, not a number") from None
