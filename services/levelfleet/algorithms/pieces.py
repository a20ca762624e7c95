"""Cuts a minibatch into micro-batches. The cuts depend on the data alone, never on the machine."""

import math
from dataclasses import dataclass

import numpy as np

_SMALLEST_WORTH_HALVING = 32


@dataclass(frozen=True)
class Piece:
    members: np.ndarray
    """Which samples, or which trajectories, of the minibatch it holds."""
    observations: np.ndarray

    @classmethod
    def whole(cls, observations: np.ndarray) -> "Piece":
        return cls(np.arange(len(observations)), observations)

    def cut(self, count: int) -> list["Piece"]:
        """Up to `count` even pieces. Equal samples stay together, and trajectories stay whole."""
        if count == 1:
            return [self]
        if self.observations.ndim == 1:
            order = np.argsort(self.observations, kind="stable")
            _, starts = np.unique(self.observations[order], return_index=True)
            size = math.ceil(len(starts) / count)
            parts = np.split(order, starts[size::size])
        else:
            parts = np.array_split(np.arange(len(self.members)), min(count, len(self.members)))
        return [Piece(self.members[part], self.observations[part]) for part in parts]

    def cut_to(self, size: int, in_pairs: bool = False) -> list["Piece"]:
        """Pieces of about `size` distinct observations. Pairs keep two threads equally busy."""
        distinct = len(np.unique(self.observations))
        count = math.ceil(distinct / size)
        if in_pairs and distinct >= _SMALLEST_WORTH_HALVING:
            count += count % 2
        return self.cut(count)
