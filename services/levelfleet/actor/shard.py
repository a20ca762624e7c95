"""A shard: a fixed group of env slots that can be saved between rollouts and go on elsewhere."""

from collections.abc import Callable

import numpy as np
import torch

from levelfleet.algorithms.agent import agent_class
from levelfleet.envs import draw_level, make_env
from levelfleet.envs.base import Arrays, Step
from levelfleet.envs.practice import PracticeEnv
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.networks.stacking import push
from levelfleet.spec.agents import SearchSpec
from levelfleet.spec.envs import ProcgenSpec
from levelfleet.task import Task
from levelfleet.tensor_files import prefixed, under
from levelfleet.unroll import FrameTable, ShardPosition, Unroll, pack_state, unpack_state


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

    @torch.inference_mode()
    def roll_out(
        self, network: ActorCritic, version: int, check_stop: Callable[[], None] = lambda: None
    ) -> Unroll:
        # A stream per rollout: no generator has to be saved for a shard to go on exactly.
        self._rng = self._task.rng("shard", self.index, self.sequence, 1)
        self._env.begin_rollout(self._rng, self.sequence)
        recording = _Recording(self._stacks, self._first)
        features: dict[bytes, np.ndarray] = {}
        for _ in range(self._task.spec.algorithm.rollout):
            check_stop()
            choice = self._act(network, _encode(network, recording, features), self._rng)
            step = self._env.step(choice["actions"])
            recording.add(choice, step, self._env.frames)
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


class _Recording:
    """A rollout as it grows, step by step."""

    def __init__(self, stacks: np.ndarray, first: np.ndarray) -> None:
        self.frames = FrameTable()
        self._blank = int(self.frames.add(np.zeros_like(stacks[0, :1]))[0])
        rows = self.frames.add(stacks.reshape(-1, *stacks.shape[2:]))
        self.stacks = [rows.reshape(stacks.shape[:2])]
        self.first = [first]
        self._finals: list[np.ndarray] = []
        self._columns: list[Arrays] = []

    def add(self, choice: Arrays, step: Step, next_frames: np.ndarray) -> None:
        before = self.stacks[-1]
        final = np.zeros_like(before)
        if (cut := step.truncated).any():
            newest = self.frames.add(step.last_frames[cut])
            final[cut] = push(before[cut], newest, np.zeros(len(newest), bool))
        self._finals.append(final)
        self.stacks.append(push(before, self.frames.add(next_frames), step.ended, self._blank))
        self.first.append(step.ended)
        kept = ("rewards", "levels", "life_lost", "truncated", "returns", "lengths", "completed")
        self._columns.append(choice | {name: getattr(step, name) for name in kept})

    def arrays(self) -> Arrays:
        arrays = {
            name: np.stack([column[name] for column in self._columns], axis=1)
            for name in self._columns[0]
        }
        arrays["first"] = np.stack(self.first, axis=1)
        ended = arrays["first"][:, 1:]
        arrays["episode_levels"] = arrays["levels"][ended]
        for name in ("returns", "lengths", "completed"):
            arrays[f"episode_{name}"] = arrays.pop(name)[ended]

        # One slot's frames resemble each other, so side by side they compress many times better.
        stacks = np.stack(self.stacks, axis=1)
        finals = np.stack(self._finals, axis=1)[arrays["truncated"]]
        used = np.concatenate([stacks.ravel(), finals.ravel()])
        order = used[np.sort(np.unique(used, return_index=True)[1])]
        renumbered = np.zeros(len(self.frames), np.int32)
        renumbered[order] = np.arange(len(order))
        return arrays | {
            "frames": self.frames.gather(order),
            "stacks": renumbered[stacks],
            "final_stacks": renumbered[finals],
        }


def _encode(
    network: ActorCritic, recording: _Recording, known: dict[bytes, np.ndarray]
) -> torch.Tensor:
    """Features of the newest observations. Those seen earlier in the rollout are in `known`."""
    keys = [stack.tobytes() for stack in recording.stacks[-1]]
    new = {key: slot for slot, key in enumerate(keys) if key not in known}
    if new:
        stacks = recording.frames.gather(recording.stacks[-1][list(new.values())])
        known.update(zip(new, network.encode(torch.from_numpy(stacks)).numpy(), strict=True))
    return torch.from_numpy(np.stack([known[key] for key in keys]))
