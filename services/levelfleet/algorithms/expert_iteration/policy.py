"""Finds the agent in the frame, judges the view from there, and shuns where it has been."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from levelfleet.algorithms.expert_iteration.views import (
    SIDE,
    VIEW_SPACES,
    Locator,
    MoveHead,
    Viewer,
    as_pixel,
    as_place,
    features_of,
)
from levelfleet.policies.devices import autocast
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.networks.seeding import seeded
from levelfleet.policies.policy import Decision, Exploration, Policy
from levelfleet.spec.networks import resolve_network

_LEAST_MOVE = 1.5
"""In pixels. Less is the noise of a move that was taught as none, which visits would magnify."""
_VISIT_RADIUS = 2.5
"""In pixels: the deviation of the bell that one step adds to the visits."""


class ExploringPolicy(Policy):
    """Its memory counts its visits to each pixel, and has its last place and where it aimed from
    there. Without it, a policy that is sure and wrong goes round in circles."""

    memory_size = SIDE * SIDE + 4

    def __init__(self, metadata: dict[str, Any]) -> None:
        super().__init__(metadata)
        self.network = ActorCritic(resolve_network(metadata["network"]), VIEW_SPACES, 1)
        with seeded(0):
            self.locator, self.moves = Locator(), MoveHead(self.network.spec.hidden)
        self.viewer, self._bfloat16, options = Viewer(), False, metadata["options"]
        self._temperature, self._revisit_cost = options["temperature"], options["revisit_cost"]

    def encode(self, observation: Tensor) -> Tensor:
        """Each action's logit, the pixel that each leads to, and the agent's place."""
        frames = observation[:, 0]
        with autocast(frames.device, self._bfloat16):
            places = as_place(self.locator(frames.permute(0, 3, 1, 2) / 255).float().argmax(dim=1))
            views = self.viewer(frames, places, torch.zeros_like(places[:, 0]))
            features = features_of(views, self.network).float()
        moves = self.moves(features)
        moves = moves * (moves.abs().amax(dim=2, keepdim=True) >= _LEAST_MOVE)
        ends = (places[:, None] + moves).round().clamp(0, SIDE - 1)
        return torch.cat([self.network.policy(features), as_pixel(ends), places.float()], dim=1)

    def choose(self, features: Tensor, memory: Tensor, first: Tensor, noise: Tensor) -> Decision:
        logits, ends, places = features.split([self.spaces.actions, self.spaces.actions, 2], dim=1)
        visits, before, aimed_at = (memory * ~first[:, None]).split([SIDE * SIDE, 2, 2], dim=1)
        # A place that it set out for in vain counts as visited, or it would try for ever.
        is_stuck = ((places - before).abs().amax(dim=1, keepdim=True) <= 1) & ~first[:, None]
        visits = visits + _bell(places) + is_stuck * _bell(aimed_at)
        logits = logits / self._temperature - self._revisit_cost * visits.gather(1, ends.long())
        actions = self.network.distribution.sample(logits, noise)
        aim = as_place(ends.gather(1, actions[:, None])[:, 0].long())
        return Decision(actions, torch.cat([visits, places, aim.float()], dim=1), logits)

    def draw_noise(
        self, rng: np.random.Generator, shape: tuple[int, ...], exploration: Exploration
    ) -> np.ndarray:
        noise = self.network.distribution.draw_noise(rng, (*shape, self.spaces.actions))
        return (noise * (not exploration.greedy)).astype(np.float32)

    def use_bfloat16(self) -> None:
        self._bfloat16 = True


def _bell(places: Tensor) -> Tensor:
    """Its tails are cut off before they become denormal numbers, which are slow."""
    offsets = (torch.arange(SIDE, device=places.device) - places[..., None]) / _VISIT_RADIUS
    rows, columns = torch.exp(-0.5 * offsets.clamp(-6, 6) ** 2).unbind(1)
    return (rows[:, :, None] * columns[:, None]).flatten(1)
