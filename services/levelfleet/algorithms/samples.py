"""Steps with their columns, cut into minibatches in whatever way the network needs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import Size, Tensor

from levelfleet.algorithms.engine import Encode, Engine, Metrics, Observations, Term
from levelfleet.algorithms.engine.micro_batches import Numbers
from levelfleet.core.errors import TaskError

Columns = dict[str, Tensor]
SampleLoss = Callable[[Columns, Tensor], tuple[Tensor, Metrics]]
"""(columns, the features that heads read) to a loss and metrics, each with a value per step."""


@dataclass(eq=False)
class Samples:
    """They are single steps, or for a network with memory whole rollouts of [rows, steps]."""

    engine: Engine
    observations: Numbers
    columns: Columns
    source: Observations | None = None

    def as_steps(self) -> "Samples":
        """From [envs, steps]. A network with memory keeps its rollouts whole."""
        if self.engine.network.memory_size:
            return self
        columns = {name: column.flatten(0, 1) for name, column in self.columns.items()}
        return Samples(self.engine, self.observations.ravel(), columns, self.source)

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    def adding(self, **columns: Tensor) -> "Samples":
        for name, column in columns.items():
            if column.shape[:1] != (rows := len(self.observations),):
                shape = tuple(column.shape)
                raise TaskError(f"the column {name!r} has shape {shape}, but needs {rows} rows")
        return Samples(self.engine, self.observations, self.columns | columns, self.source)

    def take(self, rows: np.ndarray) -> "Minibatch":
        return Minibatch(self, rows)

    def minibatches(
        self, count: int, rng: np.random.Generator, epochs: int = 1
    ) -> Iterator["Samples"]:
        for _ in range(epochs):
            order = rng.permutation(len(self.observations))
            yield from map(self.take, np.array_split(order, count))

    def term(self, loss: SampleLoss, only: str | None = None) -> Term:
        """The loss's mean. `only` the policy's encoder may be run, or the value's."""
        return Term(self.observations, _Mean(self, loss), self.source, self._encode(only))

    def evaluate(
        self, head: Callable[[Columns, Tensor], Tensor], only: str | None = None
    ) -> Tensor:
        """`head` of every step, with no gradient."""

        def of_some(indices: Tensor, features: Tensor) -> Tensor:
            columns = self._columns_at(indices)
            return head(columns, self.engine.network.unroll_core(features, columns)[0])

        return self.engine.evaluate(self.observations, of_some, self.source, self._encode(only))

    def policy_outputs(self) -> Tensor:
        return self.evaluate(lambda _, features: self.engine.network.heads(features)[0], "policy")

    def _columns_at(self, indices: Tensor) -> Columns:
        return {name: column[indices] for name, column in self.columns.items()}

    def _encode(self, only: str | None) -> Encode | None:
        return partial(self.engine.network.encode, only=only) if only else None


class Minibatch(Samples):
    """Its columns are gathered only when asked for, as a captured step gathers its own."""

    def __init__(self, whole: Samples, rows: np.ndarray) -> None:
        self.engine, self.source = whole.engine, whole.source
        self.whole, self.rows, self.observations = whole, rows, whole.observations[rows]

    @cached_property
    def columns(self) -> Columns:  # type: ignore[override]
        return self.whole._columns_at(self.engine.tensor(self.rows))


@dataclass
class _Mean:
    samples: Samples
    loss: SampleLoss

    def __call__(self, indices: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
        network, size = self.samples.engine.network, math.prod(self.samples.observations.shape)
        columns = self.samples._columns_at(indices)
        losses, metrics = self.loss(columns, network.unroll_core(features, columns)[0])
        _check_one_for_each_step(losses, metrics, features.shape[:-1])
        return losses.sum() / size, {name: each.sum() / size for name, each in metrics.items()}


def samples_behind(terms: Sequence[Term]) -> Samples | None:
    """Those whose `term` made the first such one."""
    return next((term.loss.samples for term in terms if isinstance(term.loss, _Mean)), None)


def _check_one_for_each_step(losses: Tensor, metrics: Metrics, steps: Size) -> None:
    """A loss sees only a micro-batch, so it cannot take the mean itself."""
    named = {"the loss": losses} | {f"the metric {name!r}": each for name, each in metrics.items()}
    for name, values in named.items():
        if (shape := tuple(np.shape(values))) not in (steps, (*steps, 1)):
            advice = "look for shapes that broadcast" if shape else "leave out its mean or sum"
            raise TaskError(
                f"{name} has shape {shape}, but needs one value for each step, in shape "
                f"{tuple(steps)}; {advice}"
            )
