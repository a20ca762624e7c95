"""Proximal policy optimisation (Schulman et al., 2017)."""

from functools import partial

import numpy as np
from torch import Tensor

from levelfleet.algorithms import losses
from levelfleet.algorithms.agent import Agent, averaged
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.spec.agents import PPOSpec


class PPO(Agent[PPOSpec]):
    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Metrics:
        engine = self.engine
        rewards, discounts = self.rewards_and_discounts(batch)
        values = engine.tensor(batch["values"])
        advantages = self.advantages(batch, rewards, discounts, self.spec.gae_lambda)
        samples = {
            "actions": engine.tensor(batch["actions"]).flatten(),
            "log_probs": engine.tensor(batch["log_probs"]).flatten(),
            "values": values.flatten(),
            "advantages": advantages.flatten(),
            "targets": (values + advantages).flatten(),
        }
        observations = batch.observations[:, :-1].ravel()

        history = []
        for _ in range(self.spec.epochs):
            for rows in np.array_split(rng.permutation(len(observations)), self.spec.minibatches):
                chosen = engine.tensor(rows)
                minibatch = {name: column[chosen] for name, column in samples.items()}
                minibatch["advantages"] = losses.standardise(minibatch["advantages"])
                term = Term(observations[rows], partial(self._loss, minibatch, progress))
                history.append(self.descend([term], progress, rng))

        fit = losses.explained_variance(samples["values"], samples["targets"])
        return averaged(history) | {"explained_variance": fit}

    def ratios_and_bounds(self, log_ratios: Tensor, clip: float) -> tuple[Tensor, float, float]:
        return log_ratios.exp(), 1 - clip, 1 + clip

    def _loss(
        self, minibatch: dict[str, Tensor], progress: float, members: Tensor, features: Tensor
    ) -> tuple[Tensor, Metrics]:
        spec, size = self.spec, len(minibatch["actions"])
        logits, values = self.network.heads(features)
        old = {name: column[members] for name, column in minibatch.items()}
        log_probs, entropy = losses.log_prob_and_entropy(logits, old["actions"])
        log_ratios = log_probs - old["log_probs"]
        ratios, low, high = self.ratios_and_bounds(log_ratios, spec.clip_range.at(progress))
        value_clip = (spec.value_clip or spec.clip_range).at(progress)
        terms = {
            "policy_loss": losses.clipped_surrogate(ratios, old["advantages"], low, high),
            "value_loss": losses.clipped_value_loss(
                values, old["values"], old["targets"], value_clip
            ),
            "entropy": entropy,
            "approx_kl": log_ratios.exp() - 1 - log_ratios,
            "clip_fraction": (ratios < low) | (ratios > high),
        }
        shares = {name: term.sum() / size for name, term in terms.items()}
        loss = (
            shares["policy_loss"]
            + spec.value_coef * shares["value_loss"]
            - spec.entropy.at(progress) * shares["entropy"]
        )
        return loss, shares
