"""A shard: a fixed group of env slots that can be saved between rollouts and go on elsewhere."""

import numpy as np
import torch

from levelfleet.actor.recording import Recording
from levelfleet.algorithms.agent import agent_class
from levelfleet.envs import draw_level, make_env
from levelfleet.envs.base import Arrays, BatchedEnv
from levelfleet.envs.practice import PracticeEnv
from levelfleet.levels.course import Course
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.spec.envs import ProcgenSpec
from levelfleet.stacking import push
from levelfleet.stopwatch import Stopwatch
from levelfleet.task import Task
from levelfleet.tensor_files import prefixed, under
from levelfleet.unroll import ShardPosition, Unroll, pack_state, unpack_state


class Shard:
    """Its env is made at its first rollout, when it is known which levels to play."""

    _memory: np.ndarray
    _skills: np.ndarray

    def __init__(self, task: Task, index: int, position: ShardPosition) -> None:
        self._task, self.index, self.sequence = task, index, position.sequence
        self.behaviour = agent_class(task.spec.algorithm).behaviour(task, index)
        self._saved = position.state
        self._course: Course | None = None
        self._phase, self._round, self._envs = 0, 0, task.envs
        self._turn = position.sequence * task.spec.resources.shard_size
        """How many levels it has started, of its hand or of the round."""

    def begin(self, course: Course) -> Recording:
        is_open = self._course is not None
        if self._saved and not is_open:
            self._restore(unpack_state(self._saved, self._task.layout.max_state_bytes))
            is_open = True
        keeps_hand = self._task.spec.algorithm.focus and is_open and course.round == self._round
        if course.hands is not None and course is not self._course and not keeps_hand:
            self._turn = 0
        before, after = (self._envs[p].without_levels() for p in (self._phase, course.phase))
        goes_on = is_open and before == after and self._round == course.round
        self._phase, self._round, self._course = course.phase, course.round, course
        if not goes_on:  # episodes go on if only the levels have changed
            self._open()
        # A stream per rollout: no generator has to be saved for a shard to go on exactly.
        self._rng = self._task.rng("shard", self.index, self.sequence, 1)
        self._env.begin_rollout(self._rng, self.sequence)
        self.behaviour.begin(course)
        return Recording(self._stacks, self._first, self._memory)

    def step(
        self, recording: Recording, network: ActorCritic, features: np.ndarray, watch: Stopwatch
    ) -> None:
        first, seen = recording.first[-1], torch.from_numpy(features)
        if (skills := network.head_spec.skills) and first.any():
            drawn = self._rng.integers(skills, size=len(first), dtype=np.int32)
            self._skills = np.where(first, drawn, self._skills)
        if skills or network.memory_size:
            before = torch.from_numpy(self._memory * ~first[:, None])
            seen, after = network.step(seen, before, torch.from_numpy(self._skills))
            self._memory = after.numpy()
        choice = self.behaviour.act(network, seen, first, self._rng)
        choice |= {"skills": self._skills} if skills else {}
        with watch("env"):
            step = self._env.step(choice["actions"])
        recording.add(choice, step, self._env.frames, self._memory)

    def finish(self, recording: Recording, version: int) -> Unroll:
        self._stacks = recording.frames.gather(recording.stacks[-1])
        self._first = recording.first[-1]
        self.sequence += 1
        arrays = recording.arrays(self._task.spec.algorithm.sends_frames)
        return Unroll(self.index, self.sequence - 1, version, arrays, self._save())

    def _next_level(self, slot: int) -> int:
        spec, env, turn = self._task.spec, self._envs[self._phase], self._turn
        self._turn += 1
        if self._course and self._course.hands is not None:
            hand = self._course.hands[self.index]
            return int(hand[turn % len(hand)])
        if spec.sampler.name == "round_robin":
            # Every shard goes round all the levels, each from a place of its own.
            count = len(env.levels)
            return env.levels[(self.index * count // spec.shards + turn) % count]
        return draw_level(env, env.levels, self._rng)

    def _open(self) -> None:
        task, env = self._task, self._envs[self._phase]
        self._rng = task.rng("shard", self.index, self.sequence, 0)
        slots, seed = task.spec.resources.shard_size, int(self._rng.integers(2**62))
        self._env: BatchedEnv = _practice_env(task, self._rng, self.sequence) or make_env(
            env, slots, self._next_level, seed
        )
        self._first, self._skills = np.ones(slots, bool), np.zeros(slots, np.int32)
        self._memory = np.zeros((slots, task.spec.network.memory_size), np.float32)
        blank = np.zeros_like(self._env.frames[:, None]).repeat(env.frame_stack, axis=1)
        self._stacks = push(blank, self._env.frames, self._first)

    def _restore(self, saved: Arrays) -> None:
        self._phase = int(saved.get("phase", 0))
        self._open()
        self._env.restore(under("env", saved))
        self._first, self._stacks = saved["first"], saved["stacks"]
        self._turn, self._round = int(saved.get("turn", 0)), int(saved.get("round", 0))
        self._memory = saved.get("memory", self._memory)
        self._skills = saved.get("skills", self._skills)

    def _save(self) -> bytes:
        # An asynchronous run cannot be repeated anyway, so it starts new episodes after a fault.
        agent = self._task.spec.algorithm
        if agent.lag_limit or not agent.sends_frames or (env := self._env.save()) is None:
            return b""
        saved = {"first": self._first, "stacks": self._stacks, "round": np.array(self._round)}
        saved |= {"memory": self._memory, "skills": self._skills}
        saved |= {"phase": np.array(self._phase), "turn": np.array(self._turn)}
        return pack_state(prefixed("env", env) | saved)


def _practice_env(task: Task, rng: np.random.Generator, sequence: int) -> PracticeEnv | None:
    spec = task.spec
    if task.solution is None:
        return None
    assert isinstance(spec.env, ProcgenSpec) and spec.algorithm.practice
    slots, noise = spec.resources.shard_size, spec.algorithm.practice.noise
    return PracticeEnv(spec.env, slots, task.solution, noise, rng, sequence)
