"""The policy of two forests. It needs no scikit-learn."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.tree_a2c.forest import Forest
from levelfleet.core.formats.tensors import Arrays, under
from levelfleet.policies.networks.actor_critic import block_sums
from levelfleet.policies.networks.distributions import ILLEGAL, Categorical, MultiCategorical
from levelfleet.policies.policy import Decision, Exploration, Policy


class ForestPolicy(Policy):
    """A row of noise is a draw for each action."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        super().__init__(metadata)
        spaces, depth = self.spaces, metadata["options"]["depth"]
        self.actor, self.critic = Forest(depth, spaces.actions), Forest(depth, 1)
        self.distribution = (
            MultiCategorical(spaces.choices) if spaces.choices else Categorical(spaces.actions)
        )
        self._pool = metadata["options"]["pool"]
        self._parts = list(zip(spaces.parts, spaces.pictures, strict=True))

    def inputs(self, stacks: Tensor) -> Tensor:
        """What trees split on: flat, pooled and without masks. Their scale does not matter."""
        rows, found, end = stacks.shape[0], [], 0
        frames = stacks.flatten(2) if stacks.ndim > 2 else stacks[..., None]
        for part, picture in self._parts:
            values = frames[..., end : (end := end + part.size)]
            if picture and self._pool > 1:
                values = block_sums(values.reshape(rows, self.frame_stack, *picture), self._pool)
            found.append(values.flatten(1).float())
        return torch.cat(found, dim=1) if found[1:] else found[0]

    def masked(self, logits: Tensor, stacks: Tensor) -> Tensor:
        if not self.spaces.mask:
            return logits
        return logits.masked_fill(stacks[:, -1, -self.spaces.actions :] > 0, ILLEGAL)

    def encode(self, observation: Tensor) -> Tensor:
        """The logits, and then the value if it is recorded."""
        inputs = self.inputs(observation)
        logits = self.masked(self.actor(inputs), observation)
        return torch.cat([logits, self.critic(inputs)], dim=1) if self.is_recorded else logits

    def choose(self, features: Tensor, memory: Tensor, first: Tensor, noise: Tensor) -> Decision:
        logits, columns = features[:, : self.spaces.actions], {}
        actions = self.distribution.sample(logits, noise)
        if self.is_recorded:
            log_probs = self.distribution.log_prob(logits, actions)
            columns = {"log_probs": log_probs, "values": features[:, -1]}
        return Decision(actions, memory, logits, columns)

    def draw_noise(
        self, rng: np.random.Generator, shape: tuple[int, ...], exploration: Exploration
    ) -> np.ndarray:
        shape = (*shape, self.spaces.actions)
        noise = np.zeros(shape) if exploration.greedy else self.distribution.draw_noise(rng, shape)
        return noise.astype(np.float32)

    def load_weights(self, weights: Arrays) -> None:
        """The forests take the size of these, so no budget limits them."""
        for name, forest in {"actor": self.actor, "critic": self.critic}.items():
            forest.clear()
            forest.extend(under(name, weights))

    def weights(self) -> Arrays:
        return {name.replace(".", "/"): array for name, array in super().weights().items()}
