"""Steps with their columns, cut into minibatches in whatever way the network needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from levelfleet.algorithms.engine import Encode, Engine, Metrics, Observations, Term

Columns = dict[str, Tensor]
SampleLoss = Callable[[Columns, Tensor], tuple[Tensor, Metrics]]
"""(columns, the features that heads read) to a loss and metrics, each with a value per step."""


@dataclass(frozen=True)
class Samples:
    """They are single steps, or for a network with memory whole rollouts of [rows, steps]."""

    engine: Engine
    observations: np.ndarray
    columns: Columns
    source: Observations | None = None

    @classmethod
    def of_rollouts(
        cls,
        engine: Engine,
        observations: np.ndarray,
        columns: Columns,
        source: Observations | None = None,
    ) -> "Samples":
        """From [envs, steps]. The columns include the network's context."""
        if not engine.network.memory_size:
            columns = {name: column.flatten(0, 1) for name, column in columns.items()}
            observations = observations.ravel()
        return cls(engine, observations, columns, source)

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    def adding(self, **columns: Tensor) -> "Samples":
        return replace(self, columns=self.columns | columns)

    def take(self, rows: np.ndarray) -> "Samples":
        columns = self._columns_at(self.engine.tensor(rows))
        return replace(self, observations=self.observations[rows], columns=columns)

    def minibatches(
        self, count: int, rng: np.random.Generator, epochs: int = 1
    ) -> Iterator["Samples"]:
        for _ in range(epochs):
            yield from map(
                self.take, np.array_split(rng.permutation(len(self.observations)), count)
            )

    def term(self, loss: SampleLoss, only: str | None = None) -> Term:
        """The loss's mean. `only` the policy's encoder may be run, or the value's."""
        size = self.observations.size

        def share(members: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            columns = self._columns_at(members)
            losses, metrics = loss(columns, self.engine.network.recall(features, columns)[0])
            return losses.sum() / size, {name: each.sum() / size for name, each in metrics.items()}

        return Term(self.observations, share, self.source, self._encode(only))

    def evaluate(
        self, head: Callable[[Columns, Tensor], Tensor], only: str | None = None
    ) -> Tensor:
        """`head` of every step, with no gradient."""

        def of_members(members: Tensor, features: Tensor) -> Tensor:
            columns = self._columns_at(members)
            return head(columns, self.engine.network.recall(features, columns)[0])

        return self.engine.evaluate(self.observations, of_members, self.source, self._encode(only))

    def policy_outputs(self) -> Tensor:
        return self.evaluate(lambda _, features: self.engine.network.heads(features)[0], "policy")

    def _columns_at(self, members: Tensor) -> Columns:
        return {name: column[members] for name, column in self.columns.items()}

    def _encode(self, only: str | None) -> Encode | None:
        return partial(self.engine.network.encode, only=only) if only else None
