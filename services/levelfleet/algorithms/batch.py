"""The unrolls of one update, merged so that each distinct observation is held once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from levelfleet.unroll import FrameTable, Unroll


class Batch:
    """Arrays are [envs, steps], as in `Unroll`, with observations replaced by numbers.

    `observations` is [envs, steps + 1], and `final_observations` has one entry for each truncated
    step. Equal numbers mean equal stacks.
    """

    def __init__(self, unrolls: Sequence[Unroll]) -> None:
        self._unrolls = unrolls
        self.frames = FrameTable()
        self.frame_blocks = [unroll.arrays["frames"] for unroll in unrolls]
        stacks, finals, every_row = [], [], []
        for unroll in unrolls:
            rows = self.frames.add(unroll.arrays["frames"])
            every_row.append(rows)
            stacks.append(rows[unroll.arrays["stacks"]])
            finals.append(rows[unroll.arrays["final_stacks"]])
        envs, times, depth = np.concatenate(stacks).shape
        every = np.concatenate([*(stack.reshape(-1, depth) for stack in stacks), *finals])
        self.stacks, numbers = _distinct_rows(every)
        self.frame_places = np.unique(np.concatenate(every_row), return_index=True)[1]
        """Where each of `frames` is in `frame_blocks`, laid end to end."""
        self.observations = numbers[: envs * times].reshape(envs, times)
        self.final_observations = numbers[envs * times :]
        slots = envs // len(unrolls)
        self.envs = np.concatenate([unroll.shard * slots + np.arange(slots) for unroll in unrolls])

    @cached_property
    def goes_on(self) -> np.ndarray:
        """[envs, steps]: false where a step ends its episode, or a life."""
        return ~(self["first"][:, 1:] | self["life_lost"])

    def stacks_of(self, observations: np.ndarray) -> np.ndarray:
        return self.frames.gather(self.stacks[observations])

    def clip_starts(self, length: int) -> np.ndarray:
        """Each (env, time) from which so many steps lie within one episode."""
        episodes = self["first"][:, :-1].cumsum(axis=1)
        return np.argwhere(
            episodes[:, length - 1 :] == episodes[:, : episodes.shape[1] - length + 1]
        )

    def sample_stacks(self, count: int) -> np.ndarray:
        """Up to `count` distinct observations, spread evenly over the batch."""
        return self.frames.gather(self.stacks[:: -(-len(self.stacks) // count)])

    def __getitem__(self, name: str) -> np.ndarray:
        return np.concatenate([unroll.arrays[name] for unroll in self._unrolls])


@dataclass(frozen=True)
class HeldFrames:
    """Observations from outside the batch."""

    frames: np.ndarray
    stacks: np.ndarray

    @classmethod
    def of_stacks(cls, stacks: np.ndarray) -> "HeldFrames":
        count, depth, *shape = stacks.shape
        return cls(stacks.reshape(-1, *shape), np.arange(count * depth).reshape(count, depth))

    def stacks_of(self, observations: np.ndarray) -> np.ndarray:
        return self.frames[self.stacks[observations]]


def _distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` along the first axis, with its inverse, at a tenth of the cost."""
    order = np.lexsort(rows.T[::-1])
    is_new = np.concatenate([[True], np.diff(rows[order], axis=0).any(axis=1)])
    numbers = np.empty(len(rows), np.int64)
    numbers[order] = is_new.cumsum() - 1
    return rows[order[is_new]], numbers
