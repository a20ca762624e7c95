"""Acts on the Q-values of the tables."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.nec.tables import Tables
from levelfleet.policies.actor_critic import ActorCriticPolicy
from levelfleet.policies.networks.distributions import is_legal
from levelfleet.policies.policy import Decision, Exploration
from levelfleet.policies.q_learning import QPolicy


class NECPolicy(ActorCriticPolicy):
    """Epsilon-greedy. A row of noise is a uniform draw for each action, one more, and epsilon.

    The draws also break ties, which are the rule until a reward is found.
    """

    epsilon = QPolicy.epsilon

    def __init__(self, metadata: dict[str, Any]) -> None:
        super().__init__(metadata)
        Tables.added_to(self.network, metadata["options"])

    def encode(self, observation: Tensor) -> Tensor:
        """To Q-values, so that a repeated observation is not searched for again."""
        tables = self.network.get_submodule("tables")
        return tables(*self.network.split_masks(super().encode(observation)))

    def choose(self, features: Tensor, memory: Tensor, first: Tensor, noise: Tensor) -> Decision:
        best, strays = features.amax(dim=1, keepdim=True), noise[:, -2:-1] < noise[:, -1:]
        is_open = (features == best) | (strays & is_legal(features))
        actions = torch.where(is_open, noise[:, :-2], -1).argmax(dim=1)
        return Decision(actions, memory, features, {"values": best[:, 0]})

    def draw_noise(
        self, rng: np.random.Generator, shape: tuple[int, ...], exploration: Exploration
    ) -> np.ndarray:
        noise = rng.random((*shape, self.spaces.actions + 2), np.float32)
        noise[..., -1] = exploration.epsilon
        return noise * (not exploration.greedy)
