"""What a learner says about levels. It is published with the weights, so the two always agree."""

from dataclasses import dataclass

import numpy as np

_PHASE, _HANDS = "course/phase", "course/hands"


@dataclass(frozen=True, eq=False)
class Course:
    phase: int = 0
    hands: np.ndarray | None = None
    """[shards, n]: the levels that each shard starts next, where the learner chooses them."""

    def arrays(self) -> dict[str, np.ndarray]:
        return {_PHASE: np.array(self.phase)} | ({} if self.hands is None else {_HANDS: self.hands})

    @classmethod
    def split_off(cls, published: dict[str, np.ndarray]) -> tuple["Course", dict[str, np.ndarray]]:
        """The course, and the weights without it."""
        weights = dict(published)
        return cls(int(weights.pop(_PHASE, 0)), weights.pop(_HANDS, None)), weights
