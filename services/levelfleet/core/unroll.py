"""What actors send and learners train on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import zstandard

from levelfleet.core.actions import action_dtype
from levelfleet.core.errors import BadInput
from levelfleet.core.formats.tensors import Arrays, TensorFormat
from levelfleet.core.spaces import Spaces

TIMERS = ("rollout", "env", "inference", "compress", "decompress")
"""The rollout includes its env and its inference."""

_STATE_FORMAT = TensorFormat("shard state", 1)
_MOST_REPORTED_LEVELS = 100_000
_MAX_SLOT_STATE_BYTES = 2 * 1024 * 1024


class Episode(NamedTuple):
    level: int
    raw_return: float
    length: int
    completed: bool


class Trial(NamedTuple):
    """How an expert's policy does on its level."""

    raw_return: float
    solved: bool
    robustness: float | None = None
    """The share of episodes with random actions that it completes, if that is asked for."""
    cpu_seconds: float = 0.0


class ShardPosition(NamedTuple):
    """Where a shard goes on from. Without a state, it starts new episodes."""

    sequence: int = 0
    state: bytes = b""


@dataclass(frozen=True)
class Unroll:
    """One rollout of one shard: N slots for T steps, env-major, with stacks of S frames.

    frames            [F, ...]      a slot's frames side by side; they may repeat
    stacks            [N, T+1, S]   the rows of `frames` that make each observation
    first             [N, T+1]      this observation begins an episode
    actions, log_probs, values, rewards, levels, life_lost, truncated
                      [N, T]        rewards are raw
    final_stacks      [K, S]        the last observation of each truncated episode, in row order
    episode_levels, episode_returns, episode_lengths, episode_completed
                      [E]           the episodes that ended

    Continuous actions, and those of several choices, are [N, T, A]. Frames hold their action masks,
    as in `core.masks`. An agent may add columns of [N, T, ...]. Where they apply:

    memory, last_memory  [N, M]     a core's state before the first step, and after the last
    final_memory      [K, M]        and after the last step of each truncated episode
    terminal_stacks   [E - K, S]    the last observation of each episode that was not truncated
    info, has_info    [N, T, I]     the env's logged fields, and which steps had them
    reported_levels   [L]           those that a Gymnasium env said it played
    """

    shard: int
    sequence: int
    version: int
    arrays: Arrays
    state: bytes = b""
    """The shard's state after this rollout, where it can be saved and is worth saving."""
    cpu_seconds: float = 0.0
    """What it cost its actor, unless that is the learner's own thread."""
    timings: Mapping[str, float] = field(default_factory=dict)
    """For each of `TIMERS`: CPU seconds, or wall time where an actor waits for others."""
    remote_inference: bool = False
    """Whether the learner chose its actions."""
    wire: bytes = b""
    """The message that it came in, where other learners need it."""

    @property
    def next_position(self) -> ShardPosition:
        return ShardPosition(self.sequence + 1, self.state)

    def episodes(self) -> list[Episode]:
        columns = ("levels", "returns", "lengths", "completed")
        rows = zip(*(self.arrays[f"episode_{name}"].tolist() for name in columns), strict=True)
        return [Episode(*row) for row in rows]


def info_means(unrolls: Sequence[Unroll], names: Sequence[str]) -> dict[str, float]:
    """Of each logged field: over the steps that had it, and over the last steps of episodes."""
    means = {}
    for index, name in enumerate(names):
        values, present, ended = (
            np.concatenate([unroll.arrays[key] for unroll in unrolls])
            for key in ("info", "has_info", "first")
        )
        for prefix, steps in (("info", True), ("final_info", ended[:, 1:])):
            if (chosen := values[..., index][present[..., index] & steps]).size:
                means[f"{prefix}/{name}"] = float(chosen.mean(dtype=np.float64))
    return means


def with_reported_levels(known: np.ndarray | None, unrolls: Sequence[Unroll]) -> np.ndarray | None:
    """None from when there are too many to list."""
    news = [u.arrays["reported_levels"] for u in unrolls if "reported_levels" in u.arrays]
    if known is not None and news:
        known = np.union1d(known, np.concatenate(news))
    return known if known is not None and len(known) <= _MOST_REPORTED_LEVELS else None


class BadUnroll(ValueError):
    """An unroll cannot be decoded, or is not what its task expects."""


def pack_state(saved: Arrays) -> bytes:
    return zstandard.compress(_STATE_FORMAT.dumps({}, saved), 1)


def unpack_state(state: bytes, max_bytes: int) -> Arrays:
    try:
        if not 0 <= zstandard.frame_content_size(state) <= max_bytes:
            raise BadUnroll(f"its shard state unpacks to more than {max_bytes:,} bytes")
        return _STATE_FORMAT.loads(zstandard.decompress(state))[1]
    except (zstandard.ZstdError, BadInput) as error:
        raise BadUnroll(f"its shard state cannot be unpacked: {error}") from None


@dataclass(frozen=True)
class UnrollLayout:
    """What every unroll of one task looks like."""

    slots: int
    steps: int
    frame_stack: int
    spaces: Spaces
    memory: int = 0
    info: int = 0
    columns: Mapping[str, str] = field(default_factory=dict)
    has_endings: bool = False

    @property
    def max_bytes(self) -> int:
        """The most that an honest unroll's arrays can hold: each step may add two frames."""
        frame = int(np.prod(self.spaces.packed_shape)) * np.dtype(self.spaces.frame_dtype).itemsize
        others = 256 + 8 * (self.spaces.actions + self.memory + self.info)
        others += sum(np.dtype(dtype).itemsize for dtype in self.columns.values())
        return self.slots * (self.steps + self.frame_stack + 1) * (2 * frame + others)

    @property
    def max_state_bytes(self) -> int:
        return self.slots * _MAX_SLOT_STATE_BYTES

    def check(self, arrays: Arrays) -> None:
        n, t, s = self.slots, self.steps, self.frame_stack
        frames = len(np.atleast_1d(arrays.get("frames", ())))
        truncations = np.count_nonzero(arrays.get("truncated", ()))
        episodes = len(np.atleast_1d(arrays.get("episode_levels", ())))
        expected = {
            "frames": (self.spaces.frame_dtype, (frames, *self.spaces.packed_shape)),
            "actions": (action_dtype(self.spaces), (n, t, *self.spaces.action_row)),
            "levels": ("int32", (n, t)),
            "stacks": ("int32", (n, t + 1, s)),
            "first": ("bool", (n, t + 1)),
            "final_stacks": ("int32", (truncations, s)),
            "episode_levels": ("int32", (episodes,)),
            "episode_returns": ("float64", (episodes,)),
            "episode_lengths": ("int64", (episodes,)),
            "episode_completed": ("bool", (episodes,)),
        }
        expected |= dict.fromkeys(("log_probs", "values", "rewards"), ("float32", (n, t)))
        expected |= dict.fromkeys(("life_lost", "truncated"), ("bool", (n, t)))
        for name, column in zip(self.columns, map(np.dtype, self.columns.values()), strict=True):
            expected[name] = (column.base.name, (n, t, *column.shape))
        if self.memory:
            expected |= dict.fromkeys(("memory", "last_memory"), ("float32", (n, self.memory)))
            expected["final_memory"] = ("float32", (truncations, self.memory))
        if self.has_endings:
            expected["terminal_stacks"] = ("int32", (episodes - truncations, s))
        if self.info:
            expected["info"] = ("float32", (n, t, self.info))
            expected["has_info"] = ("bool", (n, t, self.info))
        if (reported := arrays.get("reported_levels")) is not None:
            expected["reported_levels"] = ("int32", (reported.size,))
        if arrays.keys() != expected.keys():
            raise BadUnroll(f"missing or unknown arrays: {sorted(arrays.keys() ^ expected)[:9]}")
        for name, (dtype, shape) in expected.items():
            array = arrays[name]
            if array.dtype != dtype or array.shape != shape:
                raise BadUnroll(f"{name} is {array.dtype}{array.shape}, not {dtype}{shape}")
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise BadUnroll(f"{name} holds NaN or infinity")
        limits = {name: np.array(frames) for name in expected if name.endswith("stacks")}
        if not self.spaces.bounds:
            limits["actions"] = np.array(self.spaces.choices or self.spaces.actions)
        for name, limit in limits.items():
            if ((arrays[name] < 0) | (arrays[name] >= limit)).any():
                raise BadUnroll(f"{name} holds a value outside 0 to {limit - 1}")
