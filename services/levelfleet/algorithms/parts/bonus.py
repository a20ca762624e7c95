"""What bonuses share: a running scale, and a value head that predicts their own returns."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Engine, Metrics, Term
from levelfleet.algorithms.part import Part
from levelfleet.algorithms.returns import gae
from levelfleet.networks.encoders import orthogonal
from levelfleet.networks.moments import Moments

_LAMBDA = 0.95


class Bonus(Part):
    """Its returns run on across episodes, so that ending one neither pays nor costs.

    A batch's bonuses are centred, and scaled so that their returns have been of about unit size.
    """

    def __init__(
        self, engine: Engine, name: str, gamma: float, samples: int, heads: int = 1
    ) -> None:
        """It learns from so many `samples` at each step. Each skill has one of the `heads`."""
        super().__init__(engine)
        self._name, self._gamma, self._samples = name, gamma, samples
        self.value = nn.Linear(engine.network.spec.hidden, heads)
        orthogonal(self.value, gain=0.01)
        self.sizes = Moments()

    @abstractmethod
    def measure(self, features: Tensor) -> Tensor:
        """The [envs, steps] bonuses, given the policy's features of every observation."""

    def begin_update(self, batch: Batch, progress: float, rng: np.random.Generator) -> None:
        super().begin_update(batch, progress, rng)
        engine, observations = self.engine, batch.observations
        features = engine.evaluate(observations.ravel(), lambda _, f: f, None, engine.network.embed)
        features = features.view(*observations.shape, -1)
        has_skills = self.value.out_features > 1
        heads = batch["skills"] if has_skills else np.zeros_like(observations[:, 1:])
        self.heads = engine.tensor(heads).long()
        with torch.no_grad():
            bonuses = self.measure(features)
            self._mean = bonuses.mean()
            self.sizes.observe((bonuses - self._mean).flatten())
            rewards = (1 - self._gamma**2) ** 0.5 * self.sizes(bonuses - self._mean, limit=10)
            ahead = torch.cat([self.heads, self.heads[:, -1:]], dim=1)
            values = self.value(features).gather(2, ahead[..., None])[..., 0]
        discounts = torch.full_like(rewards, self._gamma)
        self.advantages = gae(rewards, discounts, values[:, :-1], values[:, 1:], _LAMBDA)
        self._targets = (values[:, :-1] + self.advantages).flatten()

    def draw_steps(self, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(self._targets.numel())[: self._samples]

    def value_term(self, steps: np.ndarray) -> Term:
        chosen = self.engine.tensor(steps)
        heads, targets = self.heads.flatten()[chosen], self._targets[chosen]

        def loss(members: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            values = self.value(features).gather(1, heads[members, None])[:, 0]
            share = 0.5 * (values - targets[members]).square().sum() / len(steps)
            mean = self._mean * len(members) / len(steps)
            return share, {f"{self._name}_value_loss": share, f"{self._name}_bonus": mean}

        observations = self.batch.observations[:, :-1].ravel()[steps]
        return Term(observations, loss, encode=self.engine.network.embed)
