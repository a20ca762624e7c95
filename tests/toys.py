"""Tiny envs that each need one ability, and a quick way to train on them."""

import gymnasium
import numpy as np
from gymnasium import spaces

from levelfleet.core.formats.policy import policy_weights
from levelfleet.core.unroll import ShardPosition
from levelfleet.policies.file import policy_from_bytes
from levelfleet.spec.job import load_spec
from levelfleet.training.actor.actor import Actor
from levelfleet.training.learner.curriculum import Curriculum
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task

SMALLEST = {
    "rows": 64,
    "envs": 4, "rollout": 16, "epochs": 1, "minibatches": 2, "batch": 32, "warm_up": 0,
    "policy_updates": 2, "inner_updates": 2, "aux_epochs": 1, "value_epochs": 1, "iterations": 2,
    "trees": 2, "min_leaf": 2,
}  # fmt: skip
"""The least work that each agent can be asked for."""


class Toy(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin(seed)
        return self.view(), {}

    def step(self, action):
        self.time += 1
        reward, ended = self.play(action)
        return self.view(), reward, ended, False, {"time": self.time} if self.time % 2 else {}


class Lock(Toy):
    """Only one sequence of actions pays. Any slip leads back to the start."""

    def __init__(self, length=3):
        self.code = np.random.default_rng(0).integers(3, size=length)
        self.observation_space, self.action_space = spaces.Discrete(length + 1), spaces.Discrete(3)

    def begin(self, seed):
        self.place = 0

    def view(self):
        return self.place

    def play(self, action):
        self.place = self.place + 1 if action == self.code[self.place] else 0
        is_open = self.place == len(self.code)
        return float(is_open), is_open or self.time == 2 * len(self.code)


class Cue(Toy):
    """The first frame says which action pays, three steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def begin(self, seed):
        self.cue = self.np_random.integers(2)

    def view(self):
        return np.float32([(2 * self.cue - 1) * (self.time == 0), self.time == 3])

    def play(self, action):
        return float(self.time == 4 and action == self.cue), self.time == 4


class Plane(Toy):
    """A point that is pushed about. Where it has a `goal`, nearness to that pays."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (2,))

    def __init__(self, goal=None):
        self.goal = goal

    def begin(self, seed):
        self.place = np.zeros(2, np.float32)

    def view(self):
        return self.place

    def play(self, action):
        assert self.action_space.contains(action)
        self.place = self.place + action / 4
        return -np.linalg.norm(self.place - self.goal) if self.goal else 0.0, self.time == 8


class Lever(Toy):
    """The level decides which of three levers pays, and nothing shows it."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def begin(self, seed):
        self.paying = seed % 3

    def view(self):
        return np.ones(1, np.float32)

    def play(self, action):
        return float(action == self.paying), True


class Panel(Toy):
    """The action that pays is the picture's side, or the other one if the switch is on."""

    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (36, 36, 1), np.uint8),
        dials=spaces.Tuple([spaces.Discrete(2, start=5), spaces.Box(0, 9, (1,))]),
        label=spaces.Text(9),
    )
    action_space = spaces.Discrete(2, start=7)

    def begin(self, seed):
        self.side, self.switch = self.np_random.integers(2, size=2)

    def view(self):
        picture = np.zeros((36, 36, 1), np.uint8)
        picture[:, 18 * self.side : 18 * self.side + 18] = 255
        return {"picture": picture, "dials": (5 + self.switch, np.float32([0.5])), "label": "a"}

    def play(self, action):
        return float(action - 7 == self.side ^ self.switch), True


for toy in Toy.__subclasses__():
    gymnasium.register(f"{toy.__name__}-v0", toy)


class Training:
    """An actor and a learner in turn, with nothing stored."""

    def __init__(self, env, algorithm, network=None, **fields):
        spec = {"env": env, "algorithm": algorithm, "network": network, "precision": "float32"}
        self.task = task = Task(load_spec(spec | fields))
        self.trainer = Trainer(task, None, lambda: None, device="cpu", threads=1)
        self.agent, self.network = self.trainer.agent, getattr(self.trainer.agent, "network", None)
        self.actor, self.curriculum = Actor(task, lambda: None), Curriculum(task)
        for shard in range(task.spec.shards):
            self.actor.open(shard, ShardPosition())
        self.rows, self.returns = [], []

    def play(self):
        assignment = self.curriculum.assignment(0, len(self.rows))
        self.actor.adopt(len(self.rows), self.agent.acting_weights() | assignment.arrays())
        unrolls = self.actor.roll_out(range(self.task.spec.shards))
        for unroll in unrolls:
            self.task.layout.check(unroll.arrays)
        self.returns.append([e.raw_return for unroll in unrolls for e in unroll.episodes()])
        return unrolls

    def learn(self, unrolls):
        self.rows.append(self.trainer.learn(unrolls, len(self.rows), 0.0))
        return self.rows[-1]

    def run(self, updates, until=None):
        """Stops early once a batch's mean return reaches `until`."""
        for _ in range(updates):
            self.learn(self.play())
            if until is not None and self.score >= until:
                break
        return self

    @property
    def score(self):
        return np.mean(self.returns[-1] or [-np.inf])

    def policy_file(self):
        return self.task.policy_file(policy_weights(self.agent.state()), 0)

    def policy(self):
        return policy_from_bytes(self.policy_file(), seed=0)
