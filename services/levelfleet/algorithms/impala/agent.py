"""IMPALA (Espeholt et al., 2018): an actor-critic that corrects for policy lag with V-trace."""

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.agent import Agent
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.captured_step import Progress, at
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.engine.optimizers import RMSprop
from levelfleet.algorithms.impala.spec import ImpalaSpec
from levelfleet.algorithms.returns import vtrace
from levelfleet.algorithms.samples import Samples


class Impala(Agent[ImpalaSpec]):
    is_capturable = True

    @property
    def loss_scale(self) -> int:
        return self.spec.steps_per_update

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        if self.spec.optimizer == "rmsprop":
            parameters, eps = self.trained().values(), self.spec.rmsprop_epsilon
            return {"optimizer": RMSprop(parameters, alpha=0.99, eps=eps)}
        return super().make_optimizers()

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        tensor, (rewards, discounts) = self.engine.tensor, self.rewards_and_discounts(batch)
        if self.scores_levels:
            self.advantages(batch, rewards, discounts, gae_lambda=0.95)
        bonuses = torch.zeros_like(rewards)
        for part in self.parts:
            bonuses = part.reshape(bonuses)
        columns = self.context(batch)
        columns |= {name: tensor(batch[name]) for name in ("actions", "log_probs", "first")}
        columns |= {"rewards": rewards, "discounts": discounts, "bonuses": bonuses}
        rollouts = Samples(self.engine, batch.observations, columns)
        return self.minimise(self.objective, rollouts, progress, rng)

    def objective(self, rollouts: Samples, progress: Progress) -> Term:
        """Each rollout has one more observation than it has steps."""
        spec, network = self.spec, self.network
        limits = spec.rho_limit, spec.trace_limit

        def loss(rows: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            old = {name: column[rows] for name, column in rollouts.columns.items()}
            features = network.unroll_core(features, old)[0]
            outputs, all_values = network.heads(features)
            values, next_values = all_values[:, :-1], all_values[:, 1:]
            log_probs, entropy = network.distribution.log_prob_and_entropy(
                outputs[:, :-1], old["actions"]
            )
            log_ratios = log_probs - old["log_probs"]
            targets, advantages = vtrace(
                old["rewards"], old["discounts"], values, next_values, log_ratios, *limits
            )
            advantages += log_ratios.detach().exp().clamp(max=spec.rho_limit) * old["bonuses"]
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
                - at(spec.entropy, progress) * sums["entropy"]
            )
            steps = rollouts["log_probs"].numel()
            return total, {name: value / steps for name, value in sums.items()}

        return Term(rollouts.observations, loss, rollouts.source)
