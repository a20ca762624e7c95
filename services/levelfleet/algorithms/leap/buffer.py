"""Joins the pieces of episodes, relabels their goals, and draws steps by priority."""

from collections.abc import Iterable, Iterator

import numpy as np

from levelfleet.core.formats.tensors import Arrays

_LONGEST_PIECE = 1024
_STEPS_IN_A_CHUNK = 4096
_SMALLEST_ERROR = 1e-3


class Episodes:
    """The steps of each env's episode, which may span any number of unrolls."""

    def __init__(self) -> None:
        self._open: dict[int, list[Arrays]] = {}

    def extend(self, env: int, steps: Arrays, first: np.ndarray) -> Iterator[Arrays]:
        """Gives those that are over. `first` has a flag for each step, and for the one after.

        One that was broken off, as by the loss of its actor, counts as having run out of time.
        """
        pieces, begin = self._open.setdefault(env, []), 0
        for end in [*np.flatnonzero(first[:-1]).tolist(), len(first) - 1]:
            if begin < end:
                pieces.append({name: column[begin:end] for name, column in steps.items()})
            is_long = sum(len(piece["actions"]) for piece in pieces) >= _LONGEST_PIECE
            if pieces and (first[end] or is_long):
                yield {name: np.concatenate([piece[name] for piece in pieces]) for name in steps}
                pieces.clear()
            begin = end


def relabelled(episode: Arrays, count: int, rng: np.random.Generator) -> Arrays:
    """Each step gets so many more goals, from the states of its episode, before or after it."""
    visited = np.concatenate([episode["cells"][:1], episode["next_cells"]])
    drawn = rng.choice(visited[:, 0], (len(episode["goals"]), count))
    return episode | {"goals": np.concatenate([episode["goals"], drawn], axis=1)}


class GoalBuffer:
    """A ring of steps. Each pair of a step and one of its goals has a number and a priority."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._added = capacity, 0
        self.columns: Arrays = {}

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, steps: Arrays) -> None:
        """New ones come with the largest error that there is, so that they are soon drawn."""
        if "errors" not in steps:
            largest = self.columns["errors"][: len(self)].max() if len(self) else 1
            steps = steps | {"errors": np.full(steps["goals"].shape, largest, np.float32)}
        count = min(len(steps["goals"]), self._capacity)
        slots = np.arange(self._added, self._added + count) % self._capacity
        for name, column in steps.items():
            if name not in self.columns:
                self.columns[name] = np.zeros((self._capacity, *column.shape[1:]), column.dtype)
            self.columns[name][slots] = column[-count:]
        self._added += count

    def draw(
        self, shape: tuple[int, int], exponent: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Pairs, and each one's chance as a multiple of the least in its row."""
        weights = (self.columns["errors"][: len(self)].ravel() + _SMALLEST_ERROR) ** exponent
        totals = weights.cumsum(dtype=np.float64)
        pairs = totals.searchsorted(rng.random(shape) * totals[-1])
        return pairs, weights[pairs] / weights[pairs].min(axis=1, keepdims=True)

    def __getitem__(self, pairs: np.ndarray) -> Arrays:
        goals = self.columns["goals"]
        slots = pairs // goals.shape[1]
        steps = {name: each[slots] for name, each in self.columns.items() if name != "errors"}
        return steps | {"goals": goals.ravel()[pairs][..., None]}

    def prioritise(self, pairs: np.ndarray | slice, errors: np.ndarray | float) -> None:
        if self.columns:
            self.columns["errors"].ravel()[pairs] = errors

    def chunks(self) -> Iterator[Arrays]:
        """Oldest first."""
        slots = np.arange(self._added - len(self), self._added) % self._capacity
        for begin in range(0, len(slots), _STEPS_IN_A_CHUNK):
            some = slots[begin : begin + _STEPS_IN_A_CHUNK]
            yield {name: column[some] for name, column in self.columns.items()}

    @classmethod
    def of(cls, capacity: int, chunks: Iterable[Arrays]) -> "GoalBuffer":
        buffer = cls(capacity)
        for chunk in chunks:
            buffer.add(chunk)
        return buffer
