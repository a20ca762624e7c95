"""Gymnasium envs. A level is a reset seed."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from levelfleet.envs.base import UNSEEDED, Outcome
from levelfleet.envs.groups import GroupedEnv, InlineGroup
from levelfleet.envs.processes import open_group
from levelfleet.envs.structure import flatten
from levelfleet.errors import TaskError
from levelfleet.spaces import Spaces
from levelfleet.spec import gym_envs
from levelfleet.spec.envs import GymSpec


class GymEnv(GroupedEnv):
    _spec: GymSpec

    def _open(self, rng: np.random.Generator) -> Spaces:
        self._rng = rng
        self._group = open_group(GymGroup, self._spec, [UNSEEDED] * self.slots, self._cores)
        return self._group.spaces

    def _seed(self, level: int) -> int:
        return int(self._rng.integers(2**31 - 1)) if level == UNSEEDED else level


class GymGroup(InlineGroup):
    """Each reset is seeded, so an env needs no seed when it is made."""

    def __init__(self, spec: GymSpec, seeds: Sequence[int]) -> None:
        self._spec, self.spaces = spec, spec.spaces
        self._is_minigrid = gym_envs.is_minigrid(spec.game)
        self.envs = [gym_envs.make(spec.game, spec.options) for _ in seeds]
        self._closers = [weakref.finalize(self, env.close) for env in self.envs]

    @staticmethod
    def origin(spec: GymSpec) -> str:
        return gym_envs.registration(spec.game)

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        starts = zip(slots, seeds, strict=True)
        return self._frames_of([self.envs[slot].reset(seed=seed)[0] for slot, seed in starts])

    def close(self) -> None:
        self.envs.clear()
        for close in self._closers:
            close()

    def step(self, actions: np.ndarray) -> Outcome:
        space = self.envs[0].action_space
        if self.spaces.bounds:
            played = actions.clip(*self.spaces.bounds).astype(space.dtype).reshape(-1, *space.shape)
        else:
            played = (actions + space.start).tolist()
        steps = [env.step(action) for env, action in zip(self.envs, played, strict=True)]
        observations, *columns, infos = zip(*steps, strict=True)
        rewards, terminated, timed_out = map(np.array, columns, (float, bool, bool))
        if self._is_minigrid:
            completed = terminated & (rewards > 0)
        else:
            completed = np.array([bool(info.get("is_success")) for info in infos])
        frames, never = self._frames_of(observations), np.zeros(len(steps), bool)
        logged = np.array([[self._number(i, name) for name in self._spec.info] for i in infos])
        return Outcome(frames, rewards, terminated, timed_out, completed, never, logged)

    def _frames_of(self, observations: Sequence[Any]) -> np.ndarray:
        if self.spaces.fields:
            return flatten(self.spaces.fields, list(observations))
        return np.array(observations, self.spaces.frame_dtype)

    def _number(self, info: dict[str, Any], name: str) -> float:
        try:
            return float(info.get(name, math.nan))
        except (TypeError, ValueError):
            raise TaskError(f"env.info: {name} is {info[name]!r:.60}, not a number") from None
