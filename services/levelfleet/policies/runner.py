"""Runs a fixed policy in many episodes at once. Each has a random stream of its own."""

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

ChoiceAndAction = tuple[Any, Any]
"""What the policy chose, and what is played."""
_NOISE_DRAWN_AT_ONCE = 64


@dataclass
class EpisodeState:
    """What a runner keeps for one episode."""

    rng: random.Random
    noise: Iterator[np.ndarray]
    memory: np.ndarray
    first: bool = True


class PolicyRunner:
    """Without a policy, it plays at random."""

    def __init__(self, policy: Policy | None, spaces: Spaces, settings: PlaySettings) -> None:
        self._policy, self._spaces, self._settings = policy, spaces, settings
        self._step = EagerStep(policy) if policy else None  # a stuck agent sees few frames
        own = policy.epsilon if policy and not settings.greedy else 0.0
        self._epsilon = own if settings.epsilon is None else settings.epsilon

    def begin(self, start: Start, rng: random.Random) -> EpisodeState:
        if not (policy := self._policy):
            return EpisodeState(rng, iter(()), np.zeros(0))
        exploration = Exploration(self._settings.greedy, skill=sum(start) % policy.skills)
        noise = _noise(policy, np.random.default_rng(rng.getrandbits(64)), exploration)
        return EpisodeState(rng, noise, np.zeros(policy.memory_size, np.float32))

    def act(self, playing: Sequence[tuple[EpisodeState, np.ndarray]]) -> Iterator[ChoiceAndAction]:
        """For each episode, given its observation."""
        for (state, _), choice in zip(playing, self._choose(playing), strict=True):
            if self._epsilon and state.rng.random() < self._epsilon:
                self.overrule(state)
                yield choice, self._at_random(state.rng)
            else:
                yield choice, choice

    def overrule(self, state: EpisodeState) -> None:
        """Something other than the policy's choice is played."""
        if self._policy:
            state.memory = self._policy.drop_plan(state.memory[None])[0]

    def _choose(self, playing: Sequence[tuple[EpisodeState, np.ndarray]]) -> Sequence[Any]:
        if self._step is None:
            return [self._at_random(state.rng) for state, _ in playing]
        rows = ((stack, state.memory, state.first, next(state.noise)) for state, stack in playing)
        decision = self._step(Inputs(*map(np.array, zip(*rows, strict=True))))
        if not (decision.actions if decision.logits is None else decision.logits).isfinite().all():
            raise TaskError("the policy gives NaN or infinity on these levels")
        for (state, _), memory in zip(playing, decision.memory.numpy(), strict=True):
            state.memory, state.first = memory, False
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
