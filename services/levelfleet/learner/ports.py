"""All that a learner needs from outside. A cluster and a serial run each provide both."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from levelfleet.envs.base import Arrays
from levelfleet.reports import Progress
from levelfleet.unroll import Episode, ShardPosition, Unroll


@dataclass(frozen=True)
class Collected:
    unrolls: list[Unroll]
    metrics: dict[str, float] = field(default_factory=dict)


class Feed(Protocol):
    """The actors. A call that waits for them raises `Interrupted` once the task must stop."""

    def start(self, positions: Sequence[ShardPosition]) -> None: ...

    def publish(self, version: int, weights: Arrays) -> None: ...

    def collect(self) -> Collected:
        """One update's unrolls, in the order of their shards."""

    def try_level(self) -> Episode:
        """One greedy episode of an expert's level, with the weights last published."""


class Archive(Protocol):
    """The job's folder and log."""

    def checkpoint_steps(self) -> Sequence[int]:
        """The steps of the stored checkpoints, newest first."""

    def read_checkpoint(self, steps: int) -> bytes: ...

    def begin(self, steps: int, versions: dict[str, str]) -> None:
        """Training goes on from `steps`; whatever was recorded beyond that is void."""

    def save(self, steps: int, checkpoint: bytes | None, policy: bytes) -> None: ...

    def report(self, progress: Progress) -> None: ...

    def log(self, severity: str, message: str) -> None: ...
