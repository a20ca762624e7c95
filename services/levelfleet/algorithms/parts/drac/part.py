"""Data-regularised actor-critic (Raileanu et al., 2021)."""

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.batch import HeldFrames
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.parts import augmentations
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.parts.drac.spec import DrACSpec


class DrAC(Part[DrACSpec]):
    """Augmented frames only imitate the true ones, so the policy's own ratios stay right."""

    def terms(self, rng: np.random.Generator) -> list[Term]:
        network = self.engine.network
        observations = rng.permutation(self.batch.observations.ravel())[: self.spec.batch]
        stacks, size = self.batch.stacks_of(observations), len(observations)
        for name in self.spec.augmentations:
            change = getattr(augmentations, name)
            stacks = augmentations.augmented(stacks, network.picture, change, rng)

        def both_heads(indices: Tensor, features: Tensor) -> Tensor:
            outputs, values = network.heads(features)
            return torch.cat([outputs, values[:, None]], dim=1)

        originals = self.engine.evaluate(observations, both_heads)

        def loss(indices: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            (outputs, values), wanted = network.heads(features), originals[indices]
            kl = network.distribution.kl(wanted[:, :-1], outputs)
            share = (kl + 0.5 * (values - wanted[:, -1]).square()).sum() / size
            return self.weight * share, {"drac_loss": share}

        return [Term(np.arange(size), loss, HeldFrames.of_stacks(stacks))]
