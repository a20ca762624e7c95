"""A policy as one pure function, from what its env gives to what it does at its greediest."""

import numpy as np
import torch
from torch import Tensor

from levelfleet.core.errors import BadInput
from levelfleet.policies.policy import Decision, Exploration, Policy


class Standalone:
    """All that it remembers is in `state`: its last frames, then the policy's memory.

    That is zero at an episode's start. Structured observations come flat.
    """

    def __init__(self, policy: Policy, skill: int = 0) -> None:
        if skill not in range(policy.skills):
            raise BadInput(f"this policy has no skill {skill!r}")
        policy.prepare_export()
        self.policy, self.spaces, frame = policy, policy.spaces, policy.spaces.frame_shape
        noise = policy.draw_noise(np.random.default_rng(0), (1,), Exploration(True, skill=skill))
        self._noise = torch.from_numpy(noise)
        self.input_shape = (policy.frame_stack, *frame[:2]) if policy.env_stacks else frame
        self._kept = 0 if policy.env_stacks else (policy.frame_stack - 1) * int(np.prod(frame))
        self.state_size = self._kept + policy.memory_size

    def __call__(self, frames: Tensor, state: Tensor, masks: Tensor | None = None) -> Decision:
        """The decision has the env's own actions, and the next state as its memory.

        `masks` are [batch, actions], for a policy that has them. One that allows nothing is
        taken for that of an episode's end, where any action will do.
        """
        policy, kept, frames = self.policy, self._kept, frames.float()
        stacks = frames[..., None] if policy.env_stacks else frames[:, None]
        if kept:
            earlier = state[:, :kept].reshape(-1, policy.frame_stack - 1, *self.input_shape)
            stacks = torch.cat([earlier, stacks], dim=1)
        first = frames.new_zeros(frames.shape[0], dtype=torch.bool)
        noise = self._noise.to(frames.device).expand(frames.shape[0], -1)
        packed = stacks
        if masks is not None:
            illegal = (masks.float() == 0) & (masks.float().sum(dim=1, keepdim=True) > 0)
            illegal = illegal.float()[:, None].expand(-1, policy.frame_stack, -1)
            packed = torch.cat(
                [stacks.flatten(2) if stacks.ndim > 2 else stacks[..., None], illegal], dim=2
            )
        decision = policy.step(packed, state[:, kept:], first, noise)
        state = decision.memory
        if kept:
            state = torch.cat([stacks[:, 1:].flatten(1), state], dim=1)
        return decision._replace(actions=policy.for_env(decision.actions), memory=state)
