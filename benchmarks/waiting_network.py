"""Stands in for a GPU: PPO with a network that waits for a given time, and does little else."""

import time
from typing import ClassVar

import torch
from torch import Tensor, nn

from levelfleet.algorithms.ppo.spec import PPOSpec
from levelfleet.policies.actor_critic import ActorCriticPolicy
from levelfleet.spec.networks import NetworkSpec

ENTRY_POINTS = f"""
[levelfleet.networks]
waiting = {__name__}:WaitingSpec
[levelfleet.agents]
waiting = {__name__}:WaitingAgentSpec
"""


class WaitingAgentSpec(PPOSpec):
    policy: ClassVar[str] = f"{__name__}:WaitingPolicy"


class WaitingSpec(NetworkSpec):
    """It waits so many seconds for each observation."""

    implementation: ClassVar[str] = f"{__name__}:Waiting"

    hidden: int = 8
    acting: float = 0.0
    learning: float = 0.0


class WaitingPolicy(ActorCriticPolicy):
    """It leaves even the scaling of pixels to the GPU that it pretends to have."""

    def encode(self, observation: Tensor) -> Tensor:
        time.sleep(self.metadata["network"]["acting"] * len(observation))
        return torch.zeros(len(observation), self.network.spec.hidden)


class Waiting(nn.Module):
    def __init__(self, spec: WaitingSpec, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._spec, self.layer = spec, nn.Linear(shape[0], spec.hidden)

    def forward(self, pixels: Tensor) -> Tensor:
        time.sleep(self._spec.learning * len(pixels))
        return self.layer(pixels[:, :, 0, 0])
