"""What an auxiliary loss or a bonus owes to the agent that it is part of."""

import numpy as np
from torch import Tensor, nn

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Engine, Term


class Part(nn.Module):
    """Its own layers are trained and checkpointed with the agent, and never sent to actors."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine

    def begin_update(self, batch: Batch, progress: float, rng: np.random.Generator) -> None:
        self.batch, self.progress = batch, progress

    def end_update(self) -> None:
        """The batch's frames are the actors' memory, which they need back."""
        vars(self).pop("batch", None)

    def reshape(self, advantages: Tensor) -> Tensor:
        """The [envs, steps] advantages that the policy should follow. Values do not see them."""
        return advantages

    def terms(self, rng: np.random.Generator) -> list[Term]:
        """Added to each of the policy's optimiser steps."""
        raise NotImplementedError
