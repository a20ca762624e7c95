"""One policy's worth of training: the unit that the coordinator schedules."""

from dataclasses import dataclass

import numpy as np

from levelfleet.envs import spaces_of
from levelfleet.levels.sets import LevelSet
from levelfleet.spec import JobSpec
from levelfleet.unroll import UnrollLayout

_PURPOSES = ("network", "update", "shard")


@dataclass(frozen=True)
class Task:
    spec: JobSpec
    level: int | None = None
    """The one level of an expert. A train job's task has none, and plays them all."""
    attempt: int = 0

    @property
    def levels(self) -> LevelSet:
        return self.spec.env.levels if self.level is None else LevelSet.parse([self.level])

    @property
    def layout(self) -> UnrollLayout:
        spec = self.spec
        slots, steps = spec.resources.shard_size, spec.algorithm.rollout
        return UnrollLayout(slots, steps, spec.env.frame_stack, spaces_of(spec.env))

    def rng(self, purpose: str, *position: int) -> np.random.Generator:
        """A random stream that depends on where it is used, and not on the attempt or the host."""
        key = (0 if self.level is None else self.level + 1, _PURPOSES.index(purpose), *position)
        return np.random.default_rng(np.random.SeedSequence(self.spec.seed, spawn_key=key))

    def weight_version(self, updates: int) -> int:
        """Grows by one with each update, and never goes back: a restore is a new attempt."""
        return (self.attempt << 40) + updates
