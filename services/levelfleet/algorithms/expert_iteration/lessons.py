"""The labelled states that the policy learns from."""

from collections.abc import Iterator

import numpy as np

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.expert_iteration.spec import LABELS
from levelfleet.algorithms.packing import compressed, decompressed, joined, parted
from levelfleet.core.formats.tensors import Arrays
from levelfleet.envs.procgen.games import SPACES

_CHUNK = 512


class Lessons:
    """A ring of them. Their frames are compressed."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._added = capacity, 0
        self._packed = np.empty(capacity, object)
        kinds = {name: np.dtype(dtype) for name, dtype in LABELS.items()}
        self.columns = {n: np.zeros((capacity, *k.shape[1:]), k.base) for n, k in kinds.items()}

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, batch: Batch) -> None:
        """Leaves out the states in which the search found all actions alike."""
        columns = {name: batch[name] for name in self.columns}
        played = batch.stacks_of(batch.observations[:, :-1])[:, :, 0]
        for kind, frames in enumerate((played, batch["archived_frames"])):
            kept = columns["targets"][:, :, kind].any(axis=-1)
            packed = compressed(frames[kept])
            self._append(packed, {name: each[kept, kind] for name, each in columns.items()})

    def stacks_of(self, slots: np.ndarray) -> np.ndarray:
        data = decompressed(self._packed[slots].tolist())
        return np.frombuffer(data, np.uint8).reshape(-1, *SPACES.frame_shape)

    def chunks(self) -> Iterator[Arrays]:
        """Oldest first."""
        for begin in range(self._added - len(self), self._added, _CHUNK):
            slots = np.arange(begin, min(begin + _CHUNK, self._added)) % self._capacity
            packed, edges = joined(self._packed[slots].tolist())
            yield {
                "place": np.array([begin, self._capacity]),
                "packed": packed,
                "edges": edges,
                **{name: column[slots] for name, column in self.columns.items()},
            }

    def load_chunk(self, chunk: Arrays) -> None:
        """If the capacity is the same, so is each one's slot."""
        begin, capacity = chunk["place"].tolist()
        if capacity == self._capacity:
            self._added = begin
        self._append(parted(chunk["packed"], chunk["edges"]), chunk)

    def _append(self, packed: list[bytes], columns: Arrays) -> None:
        slots = np.arange(self._added, self._added + len(packed)) % self._capacity
        self._packed[slots] = np.array(packed, object)
        for name, column in self.columns.items():
            column[slots] = columns[name]
        self._added += len(packed)
