"""Gymnasium envs with discrete actions and array observations. A level is a reset seed."""

from collections.abc import Callable

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from levelfleet.envs.base import UNSEEDED, BatchedEnv, Outcome, Spaces
from levelfleet.spec.envs import EnvSpec


class GymEnv(BatchedEnv):
    def __init__(
        self, spec: EnvSpec, slots: int, next_level: Callable[[int], int], seed: int
    ) -> None:
        self._id = spec.game
        super().__init__(spec, slots, next_level, seed)

    def _open(self, rng: np.random.Generator) -> Spaces:
        self._rng = rng
        self._envs = [gymnasium.make(self._id) for _ in range(self.slots)]
        observations, actions = self._envs[0].observation_space, self._envs[0].action_space
        assert isinstance(observations, Box) and isinstance(actions, Discrete)
        self._first_action = int(actions.start)
        dtype = "uint8" if observations.dtype == np.uint8 else "float32"
        return Spaces(observations.shape, dtype, int(actions.n))

    def _begin(self, slots: np.ndarray, finished: np.ndarray) -> np.ndarray:
        frames = np.zeros((self.slots, *self.spaces.frame_shape), self.spaces.frame_dtype)
        for slot in np.flatnonzero(slots):
            level = self.levels[slot]
            seed = self._rng.integers(2**31 - 1) if level == UNSEEDED else level
            frames[slot] = self._envs[slot].reset(seed=int(seed))[0]
        return frames

    def _advance(self, actions: np.ndarray) -> Outcome:
        played = (actions + self._first_action).tolist()
        steps = [env.step(action)[:4] for env, action in zip(self._envs, played, strict=True)]
        frames, rewards, terminated, timed_out = map(np.array, zip(*steps, strict=True))
        never = np.zeros(self.slots, bool)
        frames = frames.astype(self.spaces.frame_dtype)
        return Outcome(frames, rewards, terminated, timed_out, never, never)
