"""Data-regularised actor-critic (Raileanu et al., 2021)."""

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.batch import HeldFrames
from levelfleet.algorithms.engine import Engine, Metrics, Term
from levelfleet.algorithms.parts import augmentations
from levelfleet.algorithms.parts.base import Part
from levelfleet.spec.parts import DrACSpec


class DrAC(Part):
    """Augmented frames only imitate the true ones, so the policy's own ratios stay right."""

    def __init__(self, spec: DrACSpec, engine: Engine) -> None:
        super().__init__(engine)
        self._spec = spec

    def terms(self, rng: np.random.Generator) -> list[Term]:
        network, weight = self.engine.network, self._spec.weight.at(self.progress)
        observations = rng.permutation(self.batch.observations.ravel())[: self._spec.batch]
        stacks, size = self.batch.stacks_of(observations), len(observations)
        for name in self._spec.augmentations:
            change = getattr(augmentations, name)
            stacks = augmentations.augmented(stacks, network.picture, change, rng)

        def both_heads(members: Tensor, features: Tensor) -> Tensor:
            outputs, values = network.heads(features)
            return torch.cat([outputs, values[:, None]], dim=1)

        originals = self.engine.evaluate(observations, both_heads)

        def loss(members: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            (outputs, values), wanted = network.heads(features), originals[members]
            kl = network.distribution.kl(wanted[:, :-1], outputs)
            share = (kl + 0.5 * (values - wanted[:, -1]).square()).sum() / size
            return weight * share, {"drac_loss": share}

        return [Term(np.arange(size), loss, HeldFrames.of_stacks(stacks))]
