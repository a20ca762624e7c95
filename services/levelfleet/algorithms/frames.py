"""Frames that lie in several arrays, and the search for equal ones among them."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

import numpy as np
import xxhash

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
