"""Whether an actor's shards all step together, or as two halves in turn."""

from collections.abc import Sequence
from typing import TypeVar

_T = TypeVar("_T")
_ROLLOUTS_BETWEEN_TRIES = 32


class Batching:
    """Together, they cost the fewest passes of the policy. Halves in turn hide the envs' time
    behind those. Which is quicker depends on the machine and the game, so both are tried."""

    def __init__(self) -> None:
        self._seconds = {1: 0.0, 2: 0.0}
        self._rollouts = 0

    def groups(self, shards: Sequence[_T]) -> list[Sequence[_T]]:
        if len(shards) < 2:
            return [shards]
        self._rollouts += 1
        best, other = sorted(self._seconds, key=self._seconds.__getitem__)
        count = best if self._rollouts % _ROLLOUTS_BETWEEN_TRIES else other
        return [shards[start::count] for start in range(count)]

    def observe(self, groups: int, seconds: float) -> None:
        """Of a typical step of one shard, in a rollout with so many groups."""
        self._seconds[groups] = seconds
