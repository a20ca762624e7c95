"""Diversity is all you need (Eysenbach et al., 2019). Each episode is played with one skill."""

import math

import numpy as np
from torch import Tensor, nn

from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.losses import standardise
from levelfleet.algorithms.parts.bonus import Bonus
from levelfleet.algorithms.parts.diayn.spec import DIAYNSpec


class DIAYN(Bonus[DIAYNSpec]):
    """The bonus is log q(skill | the state reached) + log K. No gradient of q shapes the policy."""

    label = "diayn"

    def build(self) -> None:
        super().build()
        hidden = self.engine.network.spec.hidden
        self.classifier = nn.Sequential(
            nn.Linear(hidden, 2 * hidden), nn.ReLU(), nn.Linear(2 * hidden, self.spec.skills)
        )

    def measure(self, features: Tensor) -> Tensor:
        guesses = self.classifier(features[:, 1:]).log_softmax(dim=2)
        bonuses = guesses.gather(2, self.heads[..., None])[..., 0] + math.log(self.spec.skills)
        # What follows an episode's end is another episode's start, which no skill led to.
        return bonuses * self.engine.tensor(~self.batch["first"][:, 1:])

    def reshape(self, advantages: Tensor) -> Tensor:
        ours = self.weight * standardise(self.advantages)
        return self.spec.task_weight * standardise(advantages) + ours

    def terms(self, rng: np.random.Generator) -> list[Term]:
        steps = self.draw_steps(rng)
        skills = self.heads.flatten()[self.engine.tensor(steps)]
        value_term = self.value_term(steps)

        def loss(indices: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            share, metrics = value_term.loss(indices, features)
            logits, size = self.classifier(features.detach()), len(steps)
            error = nn.functional.cross_entropy(logits, skills[indices], reduction="sum") / size
            accuracy = (logits.argmax(dim=1) == skills[indices]).sum() / size
            return share + error, metrics | {"diayn_loss": error, "diayn_accuracy": accuracy}

        return [value_term._replace(loss=loss).times(self.weight)]
