"""Turns the games' raw rewards into the ones that are trained on."""

from collections.abc import Sequence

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
    """`normalize` divides by the running deviation of discounted returns, pooled within a game.

    With one deviation for all games, the one with the largest rewards would drown the others.
    """

    def __init__(self, spec: BaseAgentSpec, games: Sequence[int] | None = None) -> None:
        """`games` numbers each env's game, from 0."""
        self._spec = spec
        self._returns = np.zeros(spec.envs)
        self._games = np.array(games or [0] * spec.envs)
        self._moments = np.tile([1e-4, 0.0, 1.0], (self._games.max() + 1, 1))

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
        games, variances = self._games[envs], np.empty(returns.shape)
        for game in np.unique(games):
            variances[games == game] = self._variances(game, returns[games == game])
        return (rewards / np.sqrt(variances + 1e-8)).clip(-10, 10)

    def _variances(self, game: int, returns: np.ndarray) -> np.ndarray:
        """For each step, that of the game's returns up to it."""
        counts = len(returns) * np.arange(1, returns.shape[1] + 1)
        means, squares = (each.sum(axis=0).cumsum() / counts for each in (returns, returns**2))
        variances = (squares - means**2).clip(min=0)
        moments = np.array(pooled(self._moments[game], counts, means, variances))
        self._moments[game] = moments[:, -1]
        return moments[2]

    def state(self) -> Arrays:
        return {"returns": self._returns.copy(), "moments": self._moments.flatten()}

    def load_state(self, state: Arrays) -> None:
        self._returns = state["returns"].copy()
        self._moments = state["moments"].reshape(-1, 3).copy()
