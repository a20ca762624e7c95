"""Proximal policy optimisation (Schulman et al., 2017)."""

from functools import partial
from typing import TypeVar

import numpy as np
from torch import Tensor

from levelfleet.algorithms import losses
from levelfleet.algorithms.agent import Agent, averaged
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.captured_step import Progress, at
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.losses import Scalar
from levelfleet.algorithms.ppo.spec import PPOSpec
from levelfleet.algorithms.samples import Columns, Samples

SpecT = TypeVar("SpecT", bound=PPOSpec)


class PPO(Agent[SpecT]):
    is_capturable = True

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        return averaged(self.epochs(self.samples(batch, self.spec.gae_lambda), progress, rng))

    def epochs(self, samples: Samples, progress: float, rng: np.random.Generator) -> list[Metrics]:
        """Algorithm 1: K epochs of optimiser steps on the objective, a minibatch at a time."""
        minibatches = samples.minibatches(self.spec.minibatches, rng, self.spec.epochs)
        history = [self.minimise(self.objective, each, progress, rng) for each in minibatches]
        fit = losses.explained_variance(samples["values"], samples["targets"])
        return [*history, {"explained_variance": fit}]

    def objective(self, minibatch: Samples, progress: Progress) -> Term:
        minibatch = minibatch.adding(advantages=losses.standardise(minibatch["advantages"]))
        return minibatch.term(partial(self.loss, progress))

    def loss(self, progress: Progress, old: Columns, features: Tensor) -> tuple[Tensor, Metrics]:
        """Equation 9, negated, for each step. `old` is what the rollout recorded."""
        outputs, values = self.network.heads(features)
        loss, metrics = self.policy_loss(progress, old, outputs)
        value_loss = self.value_loss(progress, old, values)
        return loss + self.spec.value_coef * value_loss, metrics | {"value_loss": value_loss}

    def policy_loss(
        self, progress: Progress, old: Columns, outputs: Tensor
    ) -> tuple[Tensor, Metrics]:
        """The clipped surrogate of equation 7, less the entropy bonus."""
        log_probs, entropy = self.network.distribution.log_prob_and_entropy(outputs, old["actions"])
        log_ratios = log_probs - old["log_probs"]
        ratios, low, high = self.ratios_and_bounds(log_ratios, at(self.spec.clip_range, progress))
        surrogate = losses.clipped_surrogate(ratios, old["advantages"], low, high)
        return surrogate - at(self.spec.entropy, progress) * entropy, {
            "policy_loss": surrogate,
            "entropy": entropy,
            "approx_kl": log_ratios.exp() - 1 - log_ratios,
            "clip_fraction": (ratios < low) | (ratios > high),
        }

    def value_loss(self, progress: Progress, old: Columns, values: Tensor) -> Tensor:
        if not self.spec.clips_values:
            return 0.5 * (values - old["targets"]).square()
        clip = at(self.spec.value_clip or self.spec.clip_range, progress)
        return losses.clipped_value_loss(values, old["values"], old["targets"], clip)

    def ratios_and_bounds(self, log_ratios: Tensor, clip: Scalar) -> tuple[Tensor, Scalar, Scalar]:
        return log_ratios.exp(), 1 - clip, 1 + clip
