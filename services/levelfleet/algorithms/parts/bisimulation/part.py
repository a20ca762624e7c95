"""Deep bisimulation for control (Zhang et al., 2021)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.parts.bisimulation.spec import BisimulationSpec

_SMALLEST_DEVIATION = 0.01


def bisimulation_loss(
    features: Tensor, rewards: Tensor, means: Tensor, deviations: Tensor, gamma: float
) -> Tensor:
    """Each sample is paired with the one before it, so their order must be random."""
    apart, reward_gaps = (
        smooth_l1_loss(x, x.roll(1, 0), reduction="none") for x in (features, rewards)
    )
    futures = torch.hypot(*(x.detach() - x.detach().roll(1, 0) for x in (means, deviations)))
    return (apart - reward_gaps[:, None] - gamma * futures).square().mean()


class Bisimulation(Part[BisimulationSpec]):
    """A model predicts the next features as a Gaussian, and the reward from those."""

    def build(self) -> None:
        hidden = self.engine.network.spec.hidden
        self.transition = nn.Sequential(
            nn.Linear(hidden + self.engine.network.spaces.actions, hidden),
            nn.LayerNorm(hidden),
            nn.ReLU(),
            nn.Linear(hidden, 2 * hidden),
        )
        self.reward = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def terms(self, rng: np.random.Generator) -> list[Term]:
        batch, engine, network = self.batch, self.engine, self.engine.network
        steps = rng.permutation(np.argwhere(np.ones_like(batch.continues)))
        (envs, times), gamma = steps[: self.spec.batch].T, self.setup.job.algorithm.gamma
        actions = network.distribution.as_vectors(engine.tensor(batch["actions"][envs, times]))
        # Raw rewards differ in size from game to game, and features do not.
        rewards = engine.tensor(np.tanh(batch["rewards"][envs, times]))
        continues = engine.tensor(~batch["first"][envs, times + 1])
        following = engine.evaluate(batch.observations[envs, times + 1], encode=network.embed)

        def loss(indices: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            means, spreads = self.transition(torch.cat([features[0], actions], 1)).chunk(2, dim=1)
            deviations = nn.functional.softplus(spreads) + _SMALLEST_DEVIATION
            surprise = 0.5 * ((following - means) / deviations).square() + deviations.log()
            model_loss = (continues * surprise.mean(dim=1)).mean()
            model_loss = model_loss + (self.reward(means)[:, 0] - rewards).square().mean()
            metric_loss = bisimulation_loss(features[0], rewards, means, deviations, gamma)
            metrics = {"bisimulation_loss": metric_loss, "model_loss": model_loss}
            return self.weight * (metric_loss + model_loss), metrics

        return [Term(batch.observations[envs, times][None], loss, encode=network.embed)]
