"""Deep bisimulation for control (Zhang et al., 2021)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from levelfleet.algorithms.engine import Engine, Metrics, Term
from levelfleet.algorithms.parts.base import Part
from levelfleet.spec.parts import BisimulationSpec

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


class Bisimulation(Part):
    """A model predicts the next features as a Gaussian, and the reward from those."""

    def __init__(self, spec: BisimulationSpec, engine: Engine, gamma: float) -> None:
        super().__init__(engine)
        self._spec, self._gamma, hidden = spec, gamma, engine.network.spec.hidden
        self.transition = nn.Sequential(
            nn.Linear(hidden + engine.network.spaces.actions, hidden),
            nn.LayerNorm(hidden),
            nn.ReLU(),
            nn.Linear(hidden, 2 * hidden),
        )
        self.reward = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def terms(self, rng: np.random.Generator) -> list[Term]:
        batch, engine, weight = self.batch, self.engine, self._spec.weight.at(self.progress)
        envs, times = rng.permutation(np.argwhere(np.ones_like(batch.continues)))[
            : self._spec.batch
        ].T
        actions = engine.network.distribution.as_vectors(
            engine.tensor(batch["actions"][envs, times])
        )
        # Raw rewards differ in size from game to game, and features do not.
        rewards = engine.tensor(np.tanh(batch["rewards"][envs, times]))
        continues = engine.tensor(~batch["first"][envs, times + 1])
        embed = engine.network.embed
        following = engine.evaluate(
            batch.observations[envs, times + 1], lambda _, f: f, None, embed
        )

        def loss(members: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            means, spreads = self.transition(torch.cat([features[0], actions], dim=1)).chunk(
                2, dim=1
            )
            deviations = nn.functional.softplus(spreads) + _SMALLEST_DEVIATION
            surprise = 0.5 * ((following - means) / deviations).square() + deviations.log()
            model_loss = (continues * surprise.mean(dim=1)).mean()
            model_loss = model_loss + (self.reward(means)[:, 0] - rewards).square().mean()
            metric_loss = bisimulation_loss(features[0], rewards, means, deviations, self._gamma)
            metrics = {"bisimulation_loss": metric_loss, "model_loss": model_loss}
            return weight * (metric_loss + model_loss), metrics

        return [Term(batch.observations[envs, times][None], loss, encode=embed)]
