"""Gymnasium envs that a test writes on the spot."""

import itertools

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

_numbers = itertools.count()
PAIR, SEEN = Box(-1, 1, (2,)), np.zeros(2, np.float32)
GOOD = {"observation": SEEN, "reward": 1.0, "terminated": False, "truncated": False, "info": {}}


def registered(make):
    gymnasium.register(name := f"Written{next(_numbers)}-v0", make)
    return f"gym/{name}"


def scripted(changes, since=1, space=PAIR, seen=SEEN):
    """An env whose steps return these changes, from one step on."""

    class Scripted(gymnasium.Env):
        observation_space, action_space = space, Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return seen, None

        def step(self, action):
            self.time += 1
            parts = GOOD | {"observation": seen} | (changes if self.time >= since else {})
            return tuple(value for value in parts.values() if value is not ...)

    return registered(Scripted)
