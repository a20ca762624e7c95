"""The policy imitates its own actions, each weighted by how well it turned out."""

import numpy as np
from torch import Tensor

from levelfleet.algorithms.agent import Agent, averaged
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Metrics
from levelfleet.algorithms.losses import standardise
from levelfleet.algorithms.samples import Columns
from levelfleet_example.options import AWRSpec


class AWR(Agent[AWRSpec]):
    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Metrics:
        samples = self.samples(batch, gae_lambda=0.95)
        weights = (standardise(samples["advantages"]) / self.spec.temperature).exp().clamp(max=20)
        minibatches = samples.adding(weights=weights).minibatches(self.spec.minibatches, rng)
        return averaged([self.descend([m.term(self.loss)], progress, rng) for m in minibatches])

    def loss(self, columns: Columns, features: Tensor) -> tuple[Tensor, Metrics]:
        outputs, values = self.network.heads(features)
        log_probs, _ = self.network.distribution.log_prob_and_entropy(outputs, columns["actions"])
        policy_loss = -columns["weights"] * log_probs
        value_loss = 0.5 * (values - columns["targets"]).square()
        total = policy_loss + self.spec.value_coef * value_loss
        return total, {"policy_loss": policy_loss, "value_loss": value_loss}
