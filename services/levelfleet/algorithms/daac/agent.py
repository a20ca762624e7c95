"""Decoupled advantage actor-critic (Raileanu and Fergus, 2021).

The policy's network never predicts values, which would make it memorise levels. It predicts the
advantages of actions instead.
"""

from functools import partial

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from levelfleet.algorithms import losses
from levelfleet.algorithms.agent import averaged
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.captured_step import Progress
from levelfleet.algorithms.daac.spec import DAACSpec
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.engine.optimizers import adam
from levelfleet.algorithms.ppo.agent import PPO
from levelfleet.algorithms.samples import Columns, Samples
from levelfleet.policies.networks.encoders import orthogonal


class DAAC(PPO[DAACSpec]):
    is_capturable = True

    def make_layers(self) -> dict[str, nn.Module]:
        head = nn.Linear(self.network.spec.hidden, self.network.spaces.actions)
        return {"advantage": orthogonal(head, gain=0.1)}

    def make_optimizers(self) -> dict[str, Optimizer]:
        critic = self.network.policy_and_value_parameters()[1]
        others = [p for p in self.trained().values() if p not in set(critic)]
        return {"optimizer": adam(others), "value_optimizer": adam(critic)}

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        spec, samples = self.spec, self.samples(batch, self.spec.gae_lambda)
        samples = samples.adding(advantages=losses.standardise(samples["advantages"]))
        history = self.epochs(samples, progress, rng)
        value_epochs = 0 if self.updates % spec.value_every else spec.value_epochs
        history += [
            self.minimise(self.value_objective, minibatch, progress, rng, "value_optimizer")
            for minibatch in samples.minibatches(spec.minibatches, rng, value_epochs)
        ]
        return averaged(history)

    def objective(self, minibatch: Samples, progress: Progress) -> Term:
        return minibatch.term(partial(self.loss, progress), "policy")

    def value_objective(self, minibatch: Samples, progress: Progress) -> Term:
        def loss(old: Columns, features: Tensor) -> tuple[Tensor, Metrics]:
            each = self.value_loss(progress, old, self.network.heads(features)[1])
            return each, {"value_loss": each}

        return minibatch.term(loss, "value")

    def loss(self, progress: Progress, old: Columns, features: Tensor) -> tuple[Tensor, Metrics]:
        loss, metrics = self.policy_loss(progress, old, self.network.heads(features)[0])
        taken = self.network.distribution.as_vectors(old["actions"])
        guesses = (self.layers["advantage"](self.network.policy_features(features)) * taken).sum(
            dim=-1
        )
        errors = (guesses - old["advantages"]).square()
        return loss + self.spec.advantage_coef * errors, metrics | {"advantage_loss": errors}
