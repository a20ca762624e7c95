"""What an auxiliary loss or a bonus owes to the agent that it is part of."""

from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from levelfleet.algorithms.base import Setup
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Engine, Term
from levelfleet.spec.parts import PartSpec

SpecT = TypeVar("SpecT", bound=PartSpec)


class Part(nn.Module, Generic[SpecT]):
    """Its own layers are trained and checkpointed with the agent, and never sent to actors."""

    def __init__(self, spec: SpecT, engine: Engine, setup: Setup, **options: Any) -> None:
        super().__init__()
        self.spec, self.engine, self.setup = spec, engine, setup
        self.build(**options)

    def build(self) -> None:
        """Makes its layers and buffers, as attributes. With no spec class, it takes the options."""

    @property
    def weight(self) -> float:
        """At this update. It multiplies its own losses and bonuses by this."""
        return self.spec.weight.at(self.progress)

    def begin_update(self, batch: Batch, progress: float, rng: np.random.Generator) -> None:
        self.batch, self.progress = batch, progress

    def reshape(self, advantages: Tensor) -> Tensor:
        """The [envs, steps] advantages that the policy should follow. Values do not see them."""
        return advantages

    def terms(self, rng: np.random.Generator) -> list[Term]:
        """Its losses, which are added to each of the policy's optimiser steps."""
        return []
