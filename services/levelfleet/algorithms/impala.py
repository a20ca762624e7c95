"""IMPALA (Espeholt et al., 2018): an actor-critic that corrects for policy lag with V-trace."""

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.agent import Agent
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.returns import vtrace
from levelfleet.spec.agents import ImpalaSpec


class Impala(Agent[ImpalaSpec]):
    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        if self.spec.optimizer == "rmsprop":
            return {"optimizer": torch.optim.RMSprop(self.trained().values(), alpha=0.99, eps=0.1)}
        return super().make_optimizers()

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Metrics:
        spec, engine, network = self.spec, self.engine, self.network
        rewards, discounts = self.rewards_and_discounts(batch)
        actions = engine.tensor(batch["actions"])
        acting_log_probs = engine.tensor(batch["log_probs"])
        if self.scores_levels:
            self.advantages(batch, rewards, discounts, gae_lambda=0.95)
        context = self.context(batch)
        if "first" in context:
            context["first"] = engine.tensor(batch["first"])
        bonuses = torch.zeros_like(rewards)
        for part in self.parts:
            bonuses = part.reshape(bonuses)

        def loss(rows: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            features = network.recall(features, {name: c[rows] for name, c in context.items()})[0]
            outputs, all_values = network.heads(features)
            values, next_values = all_values[:, :-1], all_values[:, 1:]
            log_probs, entropy = network.distribution.log_prob_and_entropy(
                outputs[:, :-1], actions[rows]
            )
            log_ratios = log_probs - acting_log_probs[rows]
            targets, advantages = vtrace(
                rewards[rows],
                discounts[rows],
                values,
                next_values,
                log_ratios,
                spec.rho_limit,
                spec.trace_limit,
            )
            advantages += log_ratios.detach().exp().clamp(max=spec.rho_limit) * bonuses[rows]
            sums = {
                "policy_loss": -(advantages * log_probs).sum(),
                "value_loss": 0.5 * (targets - values).square().sum(),
                "entropy": entropy.sum(),
                "approx_kl": (log_ratios.exp() - 1 - log_ratios).sum(),
            }
            # The loss is a sum, as the published rates assume; the metrics are means.
            total = (
                sums["policy_loss"]
                + spec.value_coef * sums["value_loss"]
                - spec.entropy.at(progress) * sums["entropy"]
            )
            return total, {name: value / actions.numel() for name, value in sums.items()}

        return self.descend([Term(batch.observations, loss)], progress, rng)
