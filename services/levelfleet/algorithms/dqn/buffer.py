"""Transitions, drawn by priority. A frame is stored once, compressed, for all of its stacks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.packing import compressed, decompressed, joined, parted
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.spaces import Spaces

_SMALLEST_PRIORITY = 1e-4
_SMALLEST_WORTH_COMPRESSING = 128
_PACKED_AT_ONCE = 256
_COLUMNS = {"choices": "int64", "returns": "float32", "discounts": "float32", "weights": "float64"}


class ReplayBuffer:
    """A ring of transitions. As a source for the engine, the observation of transition i is number
    2 i, and the one that it leads to is 2 i + 1."""

    def __init__(self, capacity: int, spaces: Spaces, frame_stack: int, exponent: float) -> None:
        self._like = np.zeros(spaces.packed_shape, spaces.frame_dtype)
        self._compresses = self._like.nbytes >= _SMALLEST_WORTH_COMPRESSING
        self._exponent, self._capacity, self.added = exponent, capacity, 0
        self._frames: dict[int, bytes] = {}
        self._blocks: deque[tuple[int, range]] = deque()
        """For each batch: `added` after it, and the numbers of its frames."""
        self._stacks = np.zeros((capacity, 2, frame_stack), np.int64)
        self.columns = {name: np.zeros(capacity, dtype) for name, dtype in _COLUMNS.items()}
        self._weights = self.columns["weights"]
        self.frame_bytes = 0

    def __len__(self) -> int:
        return min(self.added, self._capacity)

    def add(
        self,
        batch: Batch,
        observations: np.ndarray,
        choices: np.ndarray,
        returns: np.ndarray,
        discounts: np.ndarray,
        errors: np.ndarray,
        spread: Callable[..., Iterable[list[bytes]]] = map,
    ) -> None:
        """`observations` is [n, 2]: the batch's numbers for where each begins and ends."""
        rows = range(len(batch.frames))
        parts = [rows[start : start + _PACKED_AT_ONCE] for start in rows[::_PACKED_AT_ONCE]]
        packed = list(chain.from_iterable(spread(partial(self._pack, batch), parts)))
        columns = {"choices": choices, "returns": returns, "discounts": discounts}
        columns["weights"] = self._weights_of(errors)
        self._append(packed, batch.stacks[observations], columns)

    def blocks(self) -> Iterator[Arrays]:
        """What is left of each batch that was added, oldest first."""
        begin = self.added - len(self)
        for end, numbers in self._blocks:
            slots = np.arange(begin, end) % self._capacity
            frames, edges = joined([self._frames[number] for number in numbers])
            yield {
                "place": np.array([begin, self._capacity]),
                "frames": frames,
                "edges": edges,
                "stacks": (self._stacks[slots] - numbers.start).astype(np.int32),
                **{name: column[slots] for name, column in self.columns.items()},
            }
            begin = end

    def load_blocks(self, blocks: Iterable[Arrays]) -> None:
        """Into an empty buffer. If its capacity is the same, so is each transition's slot."""
        for block in blocks:
            begin, capacity = block["place"].tolist()
            if capacity == self._capacity:
                self.added = begin
            self._append(parted(block["frames"], block["edges"]), block["stacks"], block)

    def _append(self, packed: list[bytes], stacks: np.ndarray, columns: Arrays) -> None:
        begin = self._blocks[-1][1].stop if self._blocks else 0
        numbers = range(begin, begin + len(packed))
        self._frames.update(zip(numbers, packed, strict=True))
        self.frame_bytes += sum(map(len, packed))
        slots = np.arange(self.added, self.added + len(stacks)) % self._capacity
        self._stacks[slots] = begin + stacks.astype(np.int64)
        for name, column in self.columns.items():
            column[slots] = columns[name]
        self.added += len(stacks)
        self._blocks.append((self.added, numbers))
        while self._blocks[0][0] <= self.added - self._capacity:
            self.frame_bytes -= sum(len(self._frames.pop(n)) for n in self._blocks.popleft()[1])

    def draw(
        self, shape: tuple[int, int], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Slots by priority, and each one's chance."""
        totals = self._weights[: len(self)].cumsum()
        slots = totals.searchsorted(rng.random(shape) * totals[-1], side="right")
        return slots, self._weights[slots] / totals[-1]

    def prioritise(self, slots: np.ndarray, errors: np.ndarray) -> None:
        self._weights[slots] = self._weights_of(errors)

    def forget(self, choice: int) -> None:
        self._weights[self.columns["choices"] == choice] = 0

    def stacks_of(self, observations: np.ndarray) -> np.ndarray:
        numbers = self._stacks[observations // 2, observations % 2]
        frames = [self._frames[number] for number in numbers.ravel().tolist()]
        data = decompressed(frames) if self._compresses else bytearray().join(frames)
        flat = np.frombuffer(data, self._like.dtype)
        return flat.reshape(*numbers.shape, *self._like.shape)

    def _weights_of(self, errors: np.ndarray) -> np.ndarray:
        return (np.abs(errors) + _SMALLEST_PRIORITY) ** self._exponent

    def _pack(self, batch: Batch, rows: range) -> list[bytes]:
        frames = batch.frames.gather(rows)
        return compressed(frames) if self._compresses else [each.tobytes() for each in frames]
