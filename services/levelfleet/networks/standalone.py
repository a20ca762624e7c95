"""A policy as one pure function, from what its env gives to what it does."""

import torch
from torch import Tensor, nn

from levelfleet.errors import BadInput
from levelfleet.networks.policy import Policy


class Standalone(nn.Module):
    """All that it remembers is in `state`: its last frames, then its core's memory.

    That is zero at an episode's start. Structured observations come flat.
    """

    def __init__(self, policy: Policy, skill: int = 0) -> None:
        super().__init__()
        self.network = network = policy.network.eval()
        if network.macros:
            raise BadInput("a policy with macros cannot be exported, as they span several steps")
        if skill not in range(network.head_spec.skills or 1):
            raise BadInput(f"this policy has no skill {skill!r}")
        network.takes_patches = False  # other runtimes have kernels of their own
        self._skill, self._env_stacks, frame = skill, policy.env_stacks, network.spaces.frame_shape
        self.input_shape = (network.frame_stack, *frame[:2]) if self._env_stacks else frame
        self._kept = (
            0 if self._env_stacks else (network.frame_stack - 1) * torch.Size(frame).numel()
        )
        self.state_size = self._kept + network.memory_size

    def forward(self, frames: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The policy head's outputs, values, and the next state."""
        network, kept, frames = self.network, self._kept, frames.float()
        stacks = frames[..., None] if self._env_stacks else frames[:, None]
        if kept:
            earlier = state[:, :kept].reshape(-1, network.frame_stack - 1, *self.input_shape)
            stacks = torch.cat([earlier, stacks], dim=1)
        skills = torch.full_like(frames.flatten(1)[:, 0], self._skill)
        features, memory = network.step(network.encode(stacks), state[:, kept:], skills)
        if kept:
            memory = torch.cat([stacks[:, 1:].flatten(1), memory], dim=1)
        return *network.heads(features), memory

    def greedy(self, outputs: Tensor) -> Tensor:
        spaces = self.network.spaces
        if not spaces.bounds:
            return outputs.argmax(dim=-1) + spaces.first_action
        low, high = torch.tensor(spaces.bounds, device=outputs.device)
        return outputs[..., : spaces.actions].clamp(low, high)
