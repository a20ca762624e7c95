"""A policy in episodes that each have a random stream of their own."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.errors import TaskError
from levelfleet.core.spaces import Spaces
from levelfleet.policies.eager import EagerStep, Inputs
from levelfleet.policies.policy import Exploration, Policy

Move = tuple[Any, Any]
"""What the policy chose, and what is played."""
_NOISE_DRAWN_AT_ONCE = 64


@dataclass
class Seat:
    """What a player keeps for one episode."""

    rng: random.Random
    noise: Iterator[np.ndarray]
    memory: np.ndarray
    first: bool = True


class Player:
    """Without a policy, it plays at random."""

    def __init__(self, policy: Policy | None, spaces: Spaces, settings: PlaySettings) -> None:
        self._policy, self._spaces, self._settings = policy, spaces, settings
        self._step = EagerStep(policy) if policy else None  # a stuck agent sees few frames
        own = policy.epsilon if policy and not settings.greedy else 0.0
        self._epsilon = own if settings.epsilon is None else settings.epsilon

    def seat(self, start: Start, rng: random.Random) -> Seat:
        if not (policy := self._policy):
            return Seat(rng, iter(()), np.zeros(0))
        exploration = Exploration(self._settings.greedy, skill=sum(start) % policy.skills)
        noise = _noise(policy, np.random.default_rng(rng.getrandbits(64)), exploration)
        return Seat(rng, noise, np.zeros(policy.memory_size, np.float32))

    def moves(self, playing: Sequence[tuple[Seat, np.ndarray]]) -> Iterator[Move]:
        """For each seat, given its observation."""
        for (seat, _), choice in zip(playing, self._choose(playing), strict=True):
            if self._epsilon and seat.rng.random() < self._epsilon:
                self.overrule(seat)
                yield choice, self._at_random(seat.rng)
            else:
                yield choice, choice

    def overrule(self, seat: Seat) -> None:
        """Something other than the policy's choice is played."""
        if self._policy:
            seat.memory = self._policy.drop_plan(seat.memory[None])[0]

    def _choose(self, playing: Sequence[tuple[Seat, np.ndarray]]) -> Sequence[Any]:
        if self._step is None:
            return [self._at_random(seat.rng) for seat, _ in playing]
        rows = ((stack, seat.memory, seat.first, next(seat.noise)) for seat, stack in playing)
        decision = self._step(Inputs(*map(np.array, zip(*rows, strict=True))))
        if not (decision.actions if decision.logits is None else decision.logits).isfinite().all():
            raise TaskError("the policy gives NaN or infinity on these levels")
        for (seat, _), memory in zip(playing, decision.memory.numpy(), strict=True):
            seat.memory, seat.first = memory, False
        bounds = self._spaces.bounds
        return list(decision.actions.numpy().clip(*bounds)) if bounds else decision.actions.tolist()

    def _at_random(self, rng: random.Random) -> Any:
        if bounds := self._spaces.bounds:
            ends = zip(*bounds, strict=True)
            return [
                rng.uniform(a, b) if b - a < 1e29 else min(max(rng.gauss(0, 1), a), b)
                for a, b in ends
            ]
        return int(rng.random() * self._spaces.actions)


def _noise(
    policy: Policy, rng: np.random.Generator, exploration: Exploration
) -> Iterator[np.ndarray]:
    held = None
    while True:
        block = policy.draw_noise(rng, (_NOISE_DRAWN_AT_ONCE,), exploration)
        held = block[0, : policy.episode_noise] if held is None else held
        block[:, : policy.episode_noise] = held
        yield from block
