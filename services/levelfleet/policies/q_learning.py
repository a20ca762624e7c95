"""The policy of a network whose head gives the values of actions, and of macros."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from levelfleet.policies.actor_critic import ActorCriticPolicy
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.networks.distributions import ILLEGAL, is_legal
from levelfleet.policies.policy import Decision, Exploration

UNDER_WAY = -1
"""The choice at a step that a macro is still playing."""


def q_values(network: ActorCritic, q: Tensor, values: Tensor, dueling: bool) -> Tensor:
    """From what the network's `heads` give."""
    if dueling and network.spaces.mask:
        legal = is_legal(q)
        mean = q.where(legal, 0).sum(dim=1, keepdim=True) / legal.sum(dim=1, keepdim=True)
        return (values[:, None] + q - mean).where(legal, ILLEGAL)
    if dueling:
        q = values[:, None] + q - q[:, : network.spaces.actions].mean(dim=1, keepdim=True)
    return network.macros(q) if network.macros else q


class QPolicy(ActorCriticPolicy):
    """Epsilon-greedy. A row of noise is a uniform draw for each choice, one more, and epsilon.

    Its memory is what is left of a macro, each action plus one.
    """

    epsilon = 0.01  # without any, it can repeat an action that does nothing until time runs out

    def __init__(self, metadata: dict[str, Any]) -> None:
        super().__init__(metadata)
        heads, self._dueling = self.network.head_spec, bool(metadata["options"].get("dueling"))
        self.memory_size, self._choices = heads.longest_macro, self.spaces.actions + heads.macros

    def choose(self, features: Tensor, memory: Tensor, first: Tensor, noise: Tensor) -> Decision:
        network, macros = self.network, self.network.macros
        logits, values = network.heads(features)
        q, epsilon = q_values(network, logits, values, self._dueling), noise[:, -1]
        is_open, greedy = is_legal(q), q.argmax(dim=1)
        at_random = noise[:, :-2].where(is_open, -1).argmax(dim=1)
        actions = choices = torch.where(noise[:, -2] < epsilon, at_random, greedy)
        chances = epsilon / is_open.sum(dim=1) + (1 - epsilon) * (choices == greedy)
        if macros:
            is_busy = (memory[:, 0] > 0) & ~first
            plan = torch.where(is_busy[:, None], memory, macros.expand(choices) + 1)
            actions, memory = plan[:, 0].long() - 1, nn.functional.pad(plan[:, 1:], (0, 1))
            choices = choices.masked_fill(is_busy, UNDER_WAY)
            chances = chances.masked_fill(is_busy, 1)
        columns = {
            "choices": choices.int(),
            "log_probs": chances.log(),
            "values": q.amax(dim=1),
            "choice_values": q.gather(1, actions[:, None])[:, 0],
        }
        return Decision(actions, memory, macros(logits) if macros else logits, columns)

    def draw_noise(
        self, rng: np.random.Generator, shape: tuple[int, ...], exploration: Exploration
    ) -> np.ndarray:
        noise = rng.random((*shape, self._choices + 2), np.float32)
        noise[..., -1] = exploration.epsilon
        return noise

    def drop_plan(self, memory: np.ndarray) -> np.ndarray:
        return np.zeros_like(memory)
