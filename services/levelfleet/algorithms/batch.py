"""The unrolls of one update, with a number for each observation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from levelfleet.algorithms.frames import Frames
from levelfleet.core.unroll import Unroll


class Batch:
    """Arrays are [envs, steps], as in `Unroll`, with observations replaced by numbers.

    `observations` is [envs, steps + 1], and `final_observations` has one entry for each truncated
    step. Equal numbers mean equal stacks, and are given env by env in order of time. The
    frames are the actors' memory, so whatever outlasts the update must copy them.
    """

    def __init__(self, unrolls: Sequence[Unroll], merges: bool = True) -> None:
        """If it `merges`, and frames seem to repeat, equal stacks get the same number."""
        self._unrolls = unrolls
        self.frames = Frames([unroll.arrays["frames"] for unroll in unrolls])
        played, finals = (
            np.concatenate([u.arrays[name] + self.frames.starts[i] for i, u in enumerate(unrolls)])
            for name in ("stacks", "final_stacks")
        )
        envs, times, depth = played.shape
        self.stacks = np.concatenate([played.reshape(-1, depth), finals])
        numbers = np.arange(len(self.stacks))
        self.is_merged = merges and self.frames.seem_to_repeat(self.stacks[:, -1])
        if self.is_merged:
            self.frames, rows = self.frames.without_repeats()
            self.stacks, numbers = distinct_rows(rows[self.stacks])
        self.observations = numbers[: envs * times].reshape(envs, times)
        self.final_observations = numbers[envs * times :]
        slots = envs // len(unrolls)
        self.envs = np.concatenate([unroll.shard * slots + np.arange(slots) for unroll in unrolls])

    @cached_property
    def continues(self) -> np.ndarray:
        """[envs, steps]: false where a step ends its episode, or a life."""
        return ~(self["first"][:, 1:] | self["life_lost"])

    @cached_property
    def identities(self) -> np.ndarray:
        """For each observation's number, one that all equal stacks share. It may hash frames."""
        if self.is_merged:
            return np.arange(len(self.stacks))
        return distinct_rows(self.frames.without_repeats()[1][self.stacks])[1]

    @cached_property
    def distinct(self) -> np.ndarray:
        """One observation of each identity."""
        return np.unique(self.identities, return_index=True)[1]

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
        return self.stacks_of(self.distinct[:: -(-len(self.distinct) // count)])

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


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` along the first axis, with its inverse, at a tenth of the cost."""
    order = np.lexsort(rows.T[::-1])
    is_new = np.concatenate([[True], np.diff(rows[order], axis=0).any(axis=1)])
    numbers = np.empty(len(rows), np.int64)
    numbers[order] = is_new.cumsum() - 1
    return rows[order[is_new]], numbers
