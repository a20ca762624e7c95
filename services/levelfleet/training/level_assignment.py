"""What a learner says about levels. It is published with the weights, so the two always agree."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

_PREFIX = "assignment/"


@dataclass(frozen=True, eq=False)
class LevelAssignment:
    phase: int = 0
    shard_levels: np.ndarray | None = None
    """[shards, n]: the levels that each shard starts next, where the learner chooses them."""
    round: int = 0
    """When it changes, every env gives up its episode and starts a new one."""
    progress: float = 0.0
    """The spent share of the budget."""

    def arrays(self) -> dict[str, np.ndarray]:
        return {_PREFIX + name: np.asarray(v) for name, v in vars(self).items() if v is not None}

    @classmethod
    def split_off(
        cls, published: dict[str, np.ndarray]
    ) -> tuple["LevelAssignment", dict[str, np.ndarray]]:
        """The assignment, and the weights without it."""
        weights = dict(published)
        found = ((f.name, weights.pop(_PREFIX + f.name, None)) for f in fields(cls))
        values: dict[str, Any] = {n: a if a.ndim else a.item() for n, a in found if a is not None}
        return cls(**values), weights
