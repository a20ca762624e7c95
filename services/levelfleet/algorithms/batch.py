"""The unrolls of one update: their frames, and a number for each observation."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import xxhash

from levelfleet.core.unroll import Unroll

# Among 6 sqrt(n) of n frames, one equal pair is to be expected where 5% have a twin.
_PROBE_SIZE = 6


class Frames:
    """Numbers frames through all the blocks, or those at `places` alone. It copies none."""

    def __init__(self, blocks: Sequence[np.ndarray], places: np.ndarray | None = None) -> None:
        self._blocks = blocks
        self.starts = np.cumsum([0, *map(len, blocks)])
        self._places = np.arange(self.starts[-1]) if places is None else places
        self.shape, self.dtype = blocks[0].shape[1:], blocks[0].dtype

    def __len__(self) -> int:
        return len(self._places)

    def gather(self, rows: np.ndarray | Sequence[int], out: np.ndarray | None = None) -> np.ndarray:
        """A copy of those at `rows`, of shape (*rows.shape, *frame_shape)."""
        places = self._places[np.asarray(rows)]
        out = np.empty((*places.shape, *self.shape), self.dtype) if out is None else out
        flat, (blocks, within) = out.reshape(-1, *self.shape), self._locate(places.ravel())
        # One call for each run of rows in the same block. Only "clip" writes straight to `out`.
        edges = [0, *((blocks[1:] != blocks[:-1]).nonzero()[0] + 1).tolist(), len(blocks)]
        for begin, end in pairwise(edges) if len(blocks) else ():
            self._blocks[blocks[begin]].take(within[begin:end], 0, flat[begin:end], "clip")
        return out

    def seem_to_repeat(self, rows: np.ndarray) -> bool:
        """Judged by a sample of these rows, which depends on their number alone."""
        count = min(len(rows), _PROBE_SIZE * math.isqrt(len(rows)))
        sample = rows[np.random.default_rng(0).choice(len(rows), count, replace=False)]
        blocks, within = (each.tolist() for each in self._locate(self._places[sample]))
        frames = (self._blocks[block][row] for block, row in zip(blocks, within, strict=True))
        return len(set(_digests(frames))) < count

    def without_repeats(self) -> tuple["Frames", np.ndarray]:
        """Each distinct frame in the order of first sight, and every row's number among those."""
        seen: dict[bytes, int] = {}
        digests = _digests(chain.from_iterable(self._blocks))
        numbers = np.array([seen.setdefault(digest, len(seen)) for digest in digests])
        return Frames(self._blocks, np.unique(numbers, return_index=True)[1]), numbers[self._places]

    def _locate(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks = self.starts.searchsorted(places, side="right") - 1
        return blocks, places - self.starts[blocks]


def _digests(frames: Iterable[np.ndarray]) -> Iterable[bytes]:
    return (xxhash.xxh3_128_digest(np.ascontiguousarray(frame).data) for frame in frames)


class Batch:
    """Arrays are [envs, steps], as in `Unroll`, with observations replaced by numbers.

    `observations` is [envs, steps + 1], and `final_observations` has one entry for each truncated
    step. For an agent that `sees_endings`, `terminal_observations` has one for each other ending.
    Equal numbers mean equal stacks, and are given env by env in order of time. The frames are the
    actors' memory, so whatever outlasts the update must copy them.
    """

    def __init__(self, unrolls: Sequence[Unroll], merges: bool = True) -> None:
        """If it `merges`, and frames seem to repeat, equal stacks get the same number."""
        self._unrolls = unrolls
        self.frames = Frames([unroll.arrays["frames"] for unroll in unrolls])
        played, finals, *terminals = (
            np.concatenate([u.arrays[name] + self.frames.starts[i] for i, u in enumerate(unrolls)])
            for name in ("stacks", "final_stacks", "terminal_stacks")
            if name in unrolls[0].arrays
        )
        envs, times, depth = played.shape
        self.stacks = np.concatenate([played.reshape(-1, depth), finals, *terminals])
        numbers = np.arange(len(self.stacks))
        self.is_merged = merges and self.frames.seem_to_repeat(self.stacks[:, -1])
        if self.is_merged:
            self.frames, rows = self.frames.without_repeats()
            self.stacks, numbers = distinct_rows(rows[self.stacks])
        self.observations = numbers[: envs * times].reshape(envs, times)
        lasts = np.split(numbers[envs * times :], [len(finals)])
        self.final_observations, self.terminal_observations = lasts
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
