"""A shard: a fixed group of env slots that can be saved between rollouts and go on elsewhere."""

import numpy as np
import torch

from levelfleet.actor.recording import Recording
from levelfleet.algorithms.agent import agent_class
from levelfleet.envs import draw_level, make_env
from levelfleet.envs.practice import PracticeEnv
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.networks.stacking import push
from levelfleet.spec.agents import SearchSpec
from levelfleet.spec.envs import ProcgenSpec
from levelfleet.stopwatch import Stopwatch
from levelfleet.task import Task
from levelfleet.tensor_files import prefixed, under
from levelfleet.unroll import ShardPosition, Unroll, pack_state, unpack_state


class Shard:
    def __init__(self, task: Task, index: int, position: ShardPosition) -> None:
        spec, slots = task.spec, task.spec.resources.shard_size
        self._task, self.index, self.sequence = task, index, position.sequence
        self._act = agent_class(spec.algorithm).act
        levels = task.levels
        self._rng = task.rng("shard", index, position.sequence, 0)
        seed = int(self._rng.integers(2**62))
        self._env = _practice_env(task, self._rng, position.sequence) or make_env(
            spec.env, slots, lambda slot: draw_level(spec.env, levels, self._rng), seed
        )
        self._first = np.ones(slots, bool)
        blank = np.zeros_like(self._env.frames[:, None]).repeat(spec.env.frame_stack, axis=1)
        self._stacks = push(blank, self._env.frames, self._first)
        if position.state:
            saved = unpack_state(position.state, task.layout.max_state_bytes)
            self._env.restore(under("env", saved))
            self._first, self._stacks = saved["first"], saved["stacks"]

    def begin(self) -> Recording:
        # A stream per rollout: no generator has to be saved for a shard to go on exactly.
        self._rng = self._task.rng("shard", self.index, self.sequence, 1)
        self._env.begin_rollout(self._rng, self.sequence)
        return Recording(self._stacks, self._first)

    def step(
        self, recording: Recording, network: ActorCritic, features: np.ndarray, watch: Stopwatch
    ) -> None:
        choice = self._act(network, torch.from_numpy(features), self._rng)
        with watch("env"):
            step = self._env.step(choice["actions"])
        recording.add(choice, step, self._env.frames)

    def finish(self, recording: Recording, version: int) -> Unroll:
        self._stacks = recording.frames.gather(recording.stacks[-1])
        self._first = recording.first[-1]
        self.sequence += 1
        return Unroll(self.index, self.sequence - 1, version, recording.arrays(), self._save())

    def _save(self) -> bytes:
        # An asynchronous run cannot be repeated anyway, so it starts new episodes after a fault.
        if self._task.spec.algorithm.lag_limit or (env := self._env.save()) is None:
            return b""
        saved = prefixed("env", env) | {"first": self._first, "stacks": self._stacks}
        return pack_state(saved)


def _practice_env(task: Task, rng: np.random.Generator, sequence: int) -> PracticeEnv | None:
    spec = task.spec
    if task.solution is None:
        return None
    assert isinstance(spec.env, ProcgenSpec) and isinstance(spec.algorithm, SearchSpec)
    slots, noise = spec.resources.shard_size, spec.algorithm.noise
    return PracticeEnv(spec.env, slots, task.solution, noise, rng, sequence)
