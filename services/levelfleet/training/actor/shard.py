"""A shard: a fixed group of env slots that can be saved between rollouts and go on elsewhere."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from levelfleet.core.errors import TaskError
from levelfleet.core.formats.tensors import Arrays, prefixed, under
from levelfleet.core.levels import LevelSet
from levelfleet.core.masks import are_legal
from levelfleet.core.stacking import push
from levelfleet.core.unroll import ShardPosition, Unroll, pack_state, unpack_state
from levelfleet.envs.base import BatchedEnv
from levelfleet.envs.making import draw_level, make_env
from levelfleet.policies.inference import Inputs
from levelfleet.policies.policy import ILLEGAL_ACTION, Exploration, Policy
from levelfleet.spec.registry import implementation
from levelfleet.training.actor.recording import Allocate, UnrollBuilder
from levelfleet.training.level_assignment import LevelAssignment
from levelfleet.training.task import Task


class Teacher(Protocol):
    """Made from an agent's spec, an env's and `check_stop`. It reads the env before each step."""

    def begin_rollout(self, levels: LevelSet, rng: np.random.Generator) -> None: ...
    def columns(self, env: BatchedEnv) -> Arrays: ...
    def close(self) -> None: ...


class Shard:
    """A rollout is `begin`, then `send` and `receive` for each step, then `finish`.

    Its env is made at its first rollout, when it is known which levels to play.
    """

    inputs: Inputs
    """For the policy's next step."""
    _env: BatchedEnv
    _teacher: Teacher | None = None
    _stacks: np.ndarray
    _first: np.ndarray
    _memory: np.ndarray
    _episode_noise: np.ndarray

    def __init__(
        self,
        task: Task,
        policy: Policy,
        index: int,
        position: ShardPosition,
        check_stop: Callable[[], None],
    ) -> None:
        self._check_stop = check_stop
        self._task, self._policy, self.index, self.sequence = task, policy, index, position.sequence
        self._layout, self._saved = task.layout, position.state
        self._assignment: LevelAssignment | None = None
        self._cores = 0
        """Those of its env, while it has one."""
        self._phase, self._round = 0, 0
        self._envs = [env.per_game[task.spec.game_of(index)] for env in task.envs]
        self._turn = position.sequence * task.spec.resources.shard_size
        """How many levels it has started, of those assigned to it or of the round."""

    def close(self) -> None:
        if self._cores:
            self._cores = 0
            self._env.close()
            if self._teacher:
                self._teacher.close()

    def begin(self, assignment: LevelAssignment, cores: int, allocate: Allocate) -> None:
        spec, layout = self._task.spec, self._layout
        if self._saved:
            self._restore(unpack_state(self._saved, layout.max_state_bytes), cores)
            self._saved = b""
        elif self._cores not in (0, cores) and (state := self._state()):
            self._restore(state, cores)
        is_open = self._cores > 0
        keeps_levels = spec.algorithm.level_batch and is_open and assignment.round == self._round
        is_reassigned = assignment.shard_levels is not None and assignment is not self._assignment
        if is_reassigned and not keeps_levels:
            self._turn = 0
        before, after = (self._envs[p].without_levels() for p in (self._phase, assignment.phase))
        continues = is_open and before == after and self._round == assignment.round
        self._phase, self._round, self._assignment = assignment.phase, assignment.round, assignment
        if not continues:  # episodes go on if only the levels have changed
            self._open(cores)
        # A stream per rollout: no generator has to be saved for a shard to go on exactly.
        self._rng = self._task.rng("shard", self.index, self.sequence, 1)
        epsilons = np.array(spec.algorithm.epsilons(assignment.progress)[self.index :: spec.shards])
        shape, exploration = (layout.steps, layout.slots), Exploration(epsilon=epsilons)
        self._noise = iter(self._policy.draw_noise(self._rng, shape, exploration))
        self._env.begin_rollout(self._rng, self.sequence)
        if self._teacher:
            rng = self._task.rng("shard", self.index, self.sequence, 2)
            self._teacher.begin_rollout(self._envs[self._phase].levels, rng)
        self._memory = self._policy.drop_plan(self._memory)  # a macro stays within one unroll
        keeps = allocate if spec.algorithm.sends_frames else None
        self._look()
        self._builder = UnrollBuilder(layout, self.inputs, keeps)

    def _look(self) -> None:
        if (noise := next(self._noise, None)) is None:
            return
        if held := self._policy.episode_noise:
            kept = np.where(self._first[:, None], noise[:, :held], self._episode_noise)
            noise[:, :held] = self._episode_noise = kept
        self.inputs = Inputs(self._stacks, self._memory, self._first, noise)

    def send(self, choice: Arrays) -> None:
        self._memory, self._choice = choice.pop("memory"), choice
        if not are_legal(self._layout.spaces, self._env.frames, choice["actions"]):
            raise TaskError(ILLEGAL_ACTION)
        if self._teacher:
            choice |= self._teacher.columns(self._env)
        self._env.send(choice["actions"])

    def receive(self) -> None:
        step, frames = self._env.receive(self._builder.room()), self._env.frames
        self._builder.add(self._choice, step, frames, self._memory)
        self._first, is_deep = step.ended, self._layout.frame_stack > 1
        self._stacks = push(self._stacks, frames, step.ended) if is_deep else frames[:, None]
        self._look()

    def finish(self, version: int) -> Unroll:
        # An asynchronous run cannot be repeated anyway, so it starts new episodes after a fault.
        state = None if self._task.spec.algorithm.lag_limit else self._state()
        arrays = self._builder.arrays()
        del self._builder
        self.sequence += 1
        packed = pack_state(state) if state else b""
        return Unroll(self.index, self.sequence - 1, version, arrays, packed)

    def _next_level(self, slot: int) -> int:
        spec, env, turn = self._task.spec, self._envs[self._phase], self._turn
        self._turn += 1
        if self._assignment and self._assignment.shard_levels is not None:
            levels = self._assignment.shard_levels[self.index]
            return int(levels[turn % len(levels)])
        if spec.sampler.name == "round_robin":
            # Every shard goes round all the levels, each from a place of its own.
            count = len(env.levels)
            first_of_its_row = self.index - spec.game_of(self.index)  # so all games start alike
            return env.levels[(first_of_its_row * count // spec.shards + turn) % count]
        return draw_level(env, env.levels, self._rng)

    def _open(self, cores: int) -> None:
        self.close()
        task, env = self._task, self._envs[self._phase]
        self._rng = task.rng("shard", self.index, self.sequence, 0)
        slots, seed = self._layout.slots, int(self._rng.integers(2**62))
        if task.solution is None:
            self._env = make_env(env, slots, self._next_level, seed, cores)
        else:
            robust = task.spec.algorithm.robustification
            assert robust and env.robustify_simulator
            self._env = implementation(env.robustify_simulator)(
                env, slots, task.solution, robust.noise, self._rng, self.sequence, cores
            )
        if teacher := task.spec.algorithm.teacher:
            self._teacher = implementation(teacher)(task.spec.algorithm, env, self._check_stop)
        self._cores, self._first = cores, np.ones(slots, bool)
        self._memory = np.zeros((slots, self._policy.memory_size), np.float32)
        self._episode_noise = np.zeros((slots, self._policy.episode_noise), np.float32)
        blank = np.zeros_like(self._env.frames[:, None]).repeat(env.frame_stack, axis=1)
        self._stacks = push(blank, self._env.frames, self._first)

    def _restore(self, saved: Arrays, cores: int) -> None:
        self._phase = int(saved["phase"])
        self._open(cores)
        self._env.restore(under("env", saved))
        self._first, self._stacks = saved["first"], saved["stacks"]
        self._turn, self._round = int(saved["turn"]), int(saved["round"])
        if saved["memory"].shape == self._memory.shape:  # the last release kept no macro in it
            self._memory = saved["memory"]
        if self._policy.episode_noise:
            self._episode_noise = saved["skills"].reshape(len(self._first), -1).astype(np.float32)

    def _state(self) -> Arrays | None:
        if not self._task.spec.algorithm.sends_frames or (env := self._env.save()) is None:
            return None
        saved = {"first": self._first, "stacks": self._stacks, "round": np.array(self._round)}
        saved |= {"memory": self._memory, "skills": self._episode_noise}  # the format's name for it
        saved |= {"phase": np.array(self._phase), "turn": np.array(self._turn)}
        return prefixed("env", env) | saved
