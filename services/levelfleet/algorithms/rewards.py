"""Turns the games' raw rewards into the ones that are trained on."""

import numpy as np
import torch

from levelfleet.algorithms.returns import running_returns
from levelfleet.core.formats.tensors import Arrays
from levelfleet.policies.networks.moments import pooled
from levelfleet.spec.agents import BaseAgentSpec


def novelty(observations: np.ndarray) -> np.ndarray:
    """A bonus for observations that are rare in this batch: 1 / sqrt(count), less its mean.

    With a mean of zero, it neither pays to prolong an episode nor to end one.
    """
    bonus = 1 / np.sqrt(np.bincount(observations.ravel())[observations])
    return (bonus - bonus.mean()).astype(np.float32)


class RewardShaper:
    """`normalize` divides by the running deviation of discounted returns, pooled over all envs."""

    def __init__(self, spec: BaseAgentSpec) -> None:
        self._spec = spec
        self._returns = np.zeros(spec.envs)
        self._moments = np.array([1e-4, 0.0, 1.0])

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
        arrays = self._returns[envs], rewards.astype(np.float64), self._spec.gamma * ~first
        returns = running_returns(*map(torch.from_numpy, arrays)).numpy()
        self._returns[envs] = returns[:, -1]
        # Each step is scaled by the variance of the returns up to it.
        counts = len(returns) * np.arange(1, returns.shape[1] + 1)
        means, squares = (each.sum(axis=0).cumsum() / counts for each in (returns, returns**2))
        moments = np.array(pooled(self._moments, counts, means, (squares - means**2).clip(min=0)))
        self._moments = moments[:, -1]
        return (rewards / np.sqrt(moments[2] + 1e-8)).clip(-10, 10)

    def state(self) -> Arrays:
        return {"returns": self._returns.copy(), "moments": self._moments.copy()}

    def load_state(self, state: Arrays) -> None:
        self._returns, self._moments = state["returns"].copy(), state["moments"].copy()
