"""Turns the games' raw rewards into the ones that are trained on."""

import numpy as np
import torch

from levelfleet.algorithms.returns import discounted_sums
from levelfleet.core.formats.tensors import Arrays
from levelfleet.spec.agents import AgentSpec


def novelty(observations: np.ndarray) -> np.ndarray:
    """A bonus for observations that are rare in this batch: 1 / sqrt(count), less its mean.

    With a mean of zero, it neither pays to prolong an episode nor to end one.
    """
    bonus = 1 / np.sqrt(np.bincount(observations.ravel())[observations])
    return (bonus - bonus.mean()).astype(np.float32)


class RewardShaper:
    """`normalize` divides by the running deviation of discounted returns, pooled over all envs."""

    def __init__(self, spec: AgentSpec) -> None:
        self._spec = spec
        self._returns = np.zeros(spec.envs)
        self._count, self._mean, self._variance = 1e-4, 0.0, 1.0

    def __call__(self, rewards: np.ndarray, first: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """Shapes [envs, steps] rewards. `envs` says which of the job's envs each row is."""
        if self._spec.reward == "normalize":
            rewards = self._normalise(rewards, first, envs)
        elif self._spec.reward == "sign":
            rewards = np.sign(rewards)
        elif self._spec.reward == "clip":
            rewards = rewards.clip(-1, 1)
        return (rewards * self._spec.reward_scale).astype(np.float32)

    def _normalise(self, rewards: np.ndarray, first: np.ndarray, envs: np.ndarray) -> np.ndarray:
        once = np.zeros(len(envs), bool)
        once[np.unique(envs, return_index=True)[1]] = True
        if not once.all():
            # A fast actor's shard can come twice in a batch. Its later unroll continues the first.
            scaled = np.empty(rewards.shape)
            for rows in (once, ~once):
                scaled[rows] = self._normalise(rewards[rows], first[rows], envs[rows])
            return scaled
        factors, terms = self._spec.gamma * ~first, rewards.astype(np.float64)
        terms[:, 0] += factors[:, 0] * self._returns[envs]
        backwards = (torch.from_numpy(each).flip(1) for each in (terms, factors))
        returns = discounted_sums(*backwards).flip(1).numpy()
        self._returns[envs] = returns[:, -1]
        return (rewards / np.sqrt(self._observe(returns) + 1e-8)).clip(-10, 10)

    def _observe(self, returns: np.ndarray) -> np.ndarray:
        """The variance of all returns so far, after each step."""
        counts = self._count + len(returns) * np.arange(1, returns.shape[1] + 1)
        gaps = returns - self._mean
        shifts = gaps.sum(axis=0).cumsum() / counts
        squares = self._count * self._variance + np.square(gaps).sum(axis=0).cumsum()
        variances = (squares / counts - shifts**2).clip(min=0)
        self._count, self._mean, self._variance = counts[-1], self._mean + shifts[-1], variances[-1]
        return variances

    def state(self) -> Arrays:
        moments = np.array([self._count, self._mean, self._variance])
        return {"returns": self._returns.copy(), "moments": moments}

    def load_state(self, state: Arrays) -> None:
        self._returns = state["returns"].copy()
        self._count, self._mean, self._variance = state["moments"].tolist()
