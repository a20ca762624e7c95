"""What bonuses share: a running scale, and a value head that predicts their own returns."""

from abc import abstractmethod
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.returns import gae, running_returns
from levelfleet.policies.networks.encoders import orthogonal
from levelfleet.policies.networks.moments import Moments
from levelfleet.spec.parts import BonusSpec

SpecT = TypeVar("SpecT", bound=BonusSpec)
_LAMBDA = 0.95


class Bonus(Part[SpecT]):
    """Its returns run on across episodes, so that ending one neither pays nor costs.

    A batch's bonuses are centred, and divided by the running deviation of their discounted returns.
    Its losses carry its weight, so that at 0 they leave the agent's gradient alone.
    """

    label: ClassVar[str]
    """Its metrics' names begin with it."""
    returns: Tensor
    """Each env's discounted sum of its bonuses so far."""

    def build(self) -> None:
        self.value = nn.Linear(self.engine.network.spec.hidden, self.spec.skill_count or 1)
        orthogonal(self.value, gain=0.01)
        self.register_buffer("returns", torch.zeros(self.setup.job.algorithm.envs))
        self.return_moments = Moments()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """A checkpoint may hold the variance of single bonuses, in place of that of returns."""
        if (variance := state.get(f"{prefix}sizes.variance")) is not None:
            self.return_moments.variance.copy_(variance / max(1 - self.spec.gamma**2, 1e-4))
            self.return_moments.count.copy_(state[f"{prefix}sizes.count"])
        super()._load_from_state_dict(state, prefix, *others)

    @abstractmethod
    def measure(self, features: Tensor) -> Tensor:
        """The [envs, steps] bonuses, given the policy's features of every observation."""

    def begin_update(self, batch: Batch, progress: float, rng: np.random.Generator) -> None:
        super().begin_update(batch, progress, rng)
        engine, observations = self.engine, batch.observations
        features = engine.evaluate(observations.ravel(), encode=engine.network.embed)
        features = features.view(*observations.shape, -1)
        heads = batch["skills"] if self.spec.skill_count else np.zeros_like(observations[:, 1:])
        self.heads = engine.tensor(heads).long()
        with torch.no_grad():
            bonuses = self.measure(features)
            self._mean = bonuses.mean()
            rewards = self._scaled(bonuses - self._mean)
            ahead = torch.cat([self.heads, self.heads[:, -1:]], dim=1)
            values = self.value(features).gather(2, ahead[..., None])[..., 0]
        discounts = torch.full_like(rewards, self.spec.gamma)
        self.advantages = gae(rewards, discounts, values[:, :-1], values[:, 1:], _LAMBDA)
        self._targets = (values[:, :-1] + self.advantages).flatten()

    def _scaled(self, bonuses: Tensor) -> Tensor:
        envs, gamma = self.engine.tensor(self.batch.envs), self.spec.gamma
        returns = running_returns(self.returns[envs], bonuses, torch.full_like(bonuses, gamma))
        self.returns[envs] = returns[:, -1]
        self.return_moments.observe(returns.flatten())
        return (bonuses / self.return_moments.deviation).clamp(-10, 10)

    def draw_steps(self, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(self._targets.numel())[: self.spec.batch]

    def value_term(self, steps: np.ndarray) -> Term:
        chosen = self.engine.tensor(steps)
        heads, targets = self.heads.flatten()[chosen], self._targets[chosen]

        def loss(indices: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
            values = self.value(features).gather(1, heads[indices, None])[:, 0]
            share = 0.5 * (values - targets[indices]).square().sum() / len(steps)
            mean = self._mean * len(indices) / len(steps)
            return share, {f"{self.label}_value_loss": share, f"{self.label}_bonus": mean}

        observations = self.batch.observations[:, :-1].ravel()[steps]
        return Term(observations, loss, encode=self.engine.network.embed)
