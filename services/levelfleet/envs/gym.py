"""Gymnasium envs. A level is a reset seed."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from levelfleet.envs.base import UNSEEDED, BatchedEnv, Outcome
from levelfleet.envs.structure import flatten
from levelfleet.errors import TaskError
from levelfleet.spaces import Spaces
from levelfleet.spec import gym_envs
from levelfleet.spec.envs import GymSpec


class GymEnv(BatchedEnv):
    def __init__(
        self, spec: GymSpec, slots: int, next_level: Callable[[int], int], seed: int
    ) -> None:
        self._spec = spec
        super().__init__(spec, slots, next_level, seed)

    def _open(self, rng: np.random.Generator) -> Spaces:
        self._rng = rng
        self._envs = [gym_envs.make(self._spec.game, self._spec.options) for _ in range(self.slots)]
        for env in self._envs:
            weakref.finalize(self, env.close)
        return self._spec.spaces

    def _begin(self, slots: np.ndarray, finished: np.ndarray) -> np.ndarray:
        observations = []
        for slot in np.flatnonzero(slots):
            level = self.levels[slot]
            seed = self._rng.integers(2**31 - 1) if level == UNSEEDED else level
            observations.append(self._envs[slot].reset(seed=int(seed))[0])
        frames = np.zeros((self.slots, *self.spaces.frame_shape), self.spaces.frame_dtype)
        frames[slots] = self._frames_of(observations)
        return frames

    def _advance(self, actions: np.ndarray) -> Outcome:
        space = self._envs[0].action_space
        if self.spaces.bounds:
            played = actions.clip(*self.spaces.bounds).astype(space.dtype).reshape(-1, *space.shape)
        else:
            played = (actions + space.start).tolist()
        steps = [env.step(action) for env, action in zip(self._envs, played, strict=True)]
        observations, *columns, infos = zip(*steps, strict=True)
        rewards, terminated, timed_out = map(np.array, columns, (float, bool, bool))
        if gym_envs.is_minigrid(self._spec.game):
            completed = terminated & (rewards > 0)
        else:
            completed = np.array([bool(info.get("is_success")) for info in infos])
        frames, never = self._frames_of(observations), np.zeros(self.slots, bool)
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
