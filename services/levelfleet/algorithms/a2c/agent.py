"""Advantage actor-critic (Mnih et al., 2016), with all envs in step."""

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from levelfleet.algorithms.a2c.spec import A2CSpec
from levelfleet.algorithms.agent import Agent
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Metrics
from levelfleet.algorithms.samples import Columns


class A2C(Agent[A2CSpec]):
    def make_optimizers(self) -> dict[str, Optimizer]:
        return {"optimizer": torch.optim.RMSprop(self.trained().values(), alpha=0.99, eps=1e-5)}

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        spec, network = self.spec, self.network

        def loss(old: Columns, features: Tensor) -> tuple[Tensor, Metrics]:
            outputs, values = network.heads(features)
            log_probs, entropy = network.distribution.log_prob_and_entropy(outputs, old["actions"])
            weights = (log_probs.detach() - old["log_probs"]).exp()  # 1, but for epsilon
            policy_loss = -weights * old["advantages"] * log_probs
            value_loss = 0.5 * (values - old["targets"]).square()
            total = policy_loss + spec.value_coef * value_loss - spec.entropy.at(progress) * entropy
            return total, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

        return self.descend([self.samples(batch, spec.gae_lambda).term(loss)], progress, rng)
