"""Gymnasium envs. A level is a reset seed."""

import math
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from levelfleet.core.errors import TaskError
from levelfleet.core.levels import UNSEEDED
from levelfleet.core.spaces import Spaces
from levelfleet.envs.base import Outcome
from levelfleet.envs.gym import ids
from levelfleet.envs.gym.frames import to_frames
from levelfleet.envs.gym.slot import Slot
from levelfleet.envs.gym.spec import GymSpec
from levelfleet.envs.processes.groups import GroupedEnv, InlineGroup
from levelfleet.envs.processes.pool import open_group


class GymEnv(GroupedEnv):
    _spec: GymSpec

    def _open(self, rng: np.random.Generator) -> Spaces:
        self._rng = rng
        # For what a constructor draws. A second stream leaves the seeds of episodes as they are.
        spare = rng.spawn(1)[0].integers(2**31 - 1, size=self.slots)
        seeds = np.where(self.levels == UNSEEDED, spare, self.levels).tolist()
        self._group = open_group(GymGroup, self._spec, seeds, self._cores)
        return self._group.spaces

    def _seed(self, level: int) -> int:
        return int(self._rng.integers(2**31 - 1)) if level == UNSEEDED else level


class GymGroup(InlineGroup):
    def __init__(self, spec: GymSpec, seeds: Sequence[int]) -> None:
        self._spec, self.spaces = spec, spec.spaces
        self._is_minigrid = ids.is_minigrid(spec.game)
        options = {"max_episode_steps": spec.max_episode_steps} | spec.options
        make = partial(ids.make, spec.game, options)
        self._slots = [Slot(spec.id, make, seed) for seed in seeds]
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

    def step(self, actions: np.ndarray) -> Outcome:
        space = self.envs[0].action_space
        if self.spaces.bounds:
            played = actions.clip(*self.spaces.bounds).astype(space.dtype).reshape(-1, *space.shape)
        else:
            played = (actions + space.start).tolist()
        steps = [slot.step(action) for slot, action in zip(self._slots, played, strict=True)]
        observations, *columns, infos = zip(*steps, strict=True)
        rewards, terminated, timed_out = map(np.array, columns, (float, bool, bool))
        if self._is_minigrid:
            completed = terminated & (rewards > 0)
        else:
            completed = np.array([bool(info.get("is_success")) for info in infos])
        frames, never = self._last_frames(observations, terminated), np.zeros(len(steps), bool)
        logged = np.array([[self._number(i, name) for name in self._spec.info] for i in infos])
        levels = np.array([slot.level for slot in self._slots], np.int32)
        return Outcome(frames, rewards, terminated, timed_out, completed, never, logged, levels)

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
