"""Envs with action masks or with several choices. Each raises if it is given an illegal action."""

import gymnasium
import numpy as np
from gymnasium import spaces

from levelfleet.spec.agents import agent_section
from tests.toys import SMALLEST, Training
from tests.written_envs import registered


class Doors(gymnasium.Env):
    """Some of five doors are open. One that is open and is the cue pays."""

    action_space = spaces.Discrete(5, start=2)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, source="info", image=False, extra=False, is_strict=True, render_mode=None):
        self.is_strict = is_strict
        self.source, self.image, self.extra, self.render_mode = source, image, extra, render_mode
        seen = spaces.Box(0, 255, (36, 36, 3), np.uint8) if image else spaces.Box(0, 1, (5,))
        parts = {"seen": seen, "action_mask": spaces.MultiBinary(5)}
        parts |= {"time": spaces.Discrete(4)} if extra else {}
        self.observation_space = spaces.Dict(parts) if source == "observation" else seen
        if source == "method":
            self.action_masks = lambda: self.mask.astype(bool).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def look(self):
        self.cue, self.mask = self.np_random.integers(5), np.zeros(5, np.int8)
        self.mask[[self.cue, self.np_random.integers(5)]] = self.time < 3
        seen = np.eye(5, dtype=np.float32)[self.cue]
        if self.image:
            seen = np.zeros((36, 36, 3), np.uint8)
            seen[7 * self.cue : 7 * self.cue + 7] = 255
        if self.source == "observation":
            return {"seen": seen, "action_mask": self.mask} | (
                {"time": self.time} if self.extra else {}
            ), {}
        return seen, {"action_mask": self.mask} if self.source == "info" else {}

    def step(self, action):
        assert self.mask[action - 2] or not self.is_strict, "an illegal action"
        reward, self.time = float(action - 2 == self.cue), self.time + 1
        seen, info = self.look()
        return seen, reward, self.time == 3, False, info

    def render(self):
        return np.full((8, 8, 3), 50 * self.cue, np.uint8)


ACTION_SPACES = {
    "MultiDiscrete": spaces.MultiDiscrete([[2, 3], [4, 2]], np.int32, start=[[0, -1], [5, 0]]),
    "MultiBinary": spaces.MultiBinary([1, 3]),
    "integers": spaces.Box(np.int16([-1, 3]), np.int16([1, 4]), dtype=np.int16),
    "one integer": spaces.Box(1, 3, (), np.uint8),
    "floats": spaces.Box(-0.1, 0.1, (2, 3), np.float64),
    "one float": spaces.Box(-1, 1, ()),
}


class Dials(gymnasium.Env):
    """The cue says whether each dial should be at its lowest or at its highest."""

    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self, kind="MultiDiscrete", masks=None):
        space = self.action_space = ACTION_SPACES[kind]
        self.masks = masks
        if isinstance(space, spaces.Box):
            self.ends = space.low, space.high
        elif isinstance(space, spaces.MultiDiscrete):
            self.ends = space.start, space.start + space.nvec - 1
        else:
            self.ends = np.zeros(space.shape), np.ones(space.shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def look(self):
        self.cue, info = self.np_random.integers(2), {}
        if self.masks:
            sizes = np.ravel(self.ends[1] - self.ends[0] + 1).astype(int)
            self.mask = [np.int8(np.arange(n) != self.np_random.integers(n)) for n in sizes]
            is_flat = self.masks == "flat"
            info["action_mask"] = np.concatenate(self.mask) if is_flat else tuple(self.mask)
        return np.eye(2, dtype=np.float32)[self.cue], info

    def step(self, action):
        space = self.action_space
        assert (action.shape, action.dtype) == (space.shape, space.dtype) and action in space
        if self.masks:
            values = np.ravel(action - self.ends[0]).astype(int)
            assert all(m[v] for m, v in zip(self.mask, values, strict=True)), "an illegal action"
        low, high, wanted = (np.float64(each) for each in (*self.ends, self.ends[self.cue]))
        reward, self.time = 1 - np.mean(abs(action - wanted) / (high - low)), self.time + 1
        seen, info = self.look()
        return seen, reward, self.time == 2, False, info


DOORS, DIALS = registered(Doors), registered(Dials)


def doors(**options):
    return {"id": DOORS, "options": options}


def dials(kind="MultiDiscrete", masks=None):
    return {"id": DIALS, "options": {"kind": kind, "masks": masks}}


def small_training(env, name="ppo", network=None, **options):
    least = {k: v for k, v in SMALLEST.items() if k in agent_section(name).model_fields}
    least |= {"episodes": 1} if name == "es" else {}
    default = {"hidden": 8} if agent_section(name).has_network else None
    return Training(env, {"name": name} | least | options, network or default)
