"""What a learner needs of its actors. A cluster and a serial run each provide it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.unroll import ShardPosition, Trial, Unroll


@dataclass(frozen=True)
class Collected:
    unrolls: list[Unroll]
    metrics: dict[str, float] = field(default_factory=dict)


class Feed(Protocol):
    """The actors. A call that waits for them raises `Interrupted` once the task must stop."""

    def start(self, positions: Sequence[ShardPosition]) -> None: ...

    def publish(self, version: int, weights: Arrays) -> None: ...

    def play_ahead(self) -> None:
        """Has the next rollout played with the weights last published, without waiting for it."""

    def collect(self) -> Collected:
        """One update's unrolls, in the order of their shards."""

    def try_level(self) -> Trial:
        """Tries an expert on its level, with the weights last published."""
