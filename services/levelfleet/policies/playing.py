"""Plays a list of episodes to their ends, so that none is left out for being long.

Each episode has a random stream of its own. So its result depends on the seed, its level and its
number, and not on what is played beside it.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from levelfleet.core.episodes import MAX_ENDLESS_STEPS, EpisodeResult, PlaySettings, Start
from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.levels import UNSEEDED
from levelfleet.core.masks import are_legal, idle_actions, legal_values
from levelfleet.core.spaces import Spaces
from levelfleet.core.stacking import push
from levelfleet.envs.making import make_env
from levelfleet.envs.replays import EpisodeRecorder
from levelfleet.policies.file import policy_from_bytes
from levelfleet.policies.inference import EagerStep, Inputs
from levelfleet.policies.policy import ILLEGAL_ACTION, Exploration, Policy
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.registry import implementation

ChoiceAndAction = tuple[Any, Any]
"""What the policy chose, and what is played."""
_NOISE_DRAWN_AT_ONCE = 64
# An env steps all of its slots. As episodes run out, one that can shrinks, and others are dropped.
_LANES_AND_SLOTS = {True: (1, 64), False: (8, 4)}


@dataclass
class EpisodeState:
    """What a runner keeps for one episode."""

    rng: random.Random
    noise: Iterator[np.ndarray]
    memory: np.ndarray
    first: bool = True


class PolicyRunner:
    """Runs a fixed policy in many episodes at once. Without one, it plays at random."""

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
        for (state, stack), choice in zip(playing, self._choose(playing), strict=True):
            if self._epsilon and state.rng.random() < self._epsilon:
                self.overrule(state)
                yield choice, self._at_random(state.rng, stack[-1])
            else:
                yield choice, choice

    def overrule(self, state: EpisodeState) -> None:
        """Something other than the policy's choice is played."""
        if self._policy:
            state.memory = self._policy.drop_plan(state.memory[None])[0]

    def _choose(self, playing: Sequence[tuple[EpisodeState, np.ndarray]]) -> Sequence[Any]:
        if self._step is None:
            return [self._at_random(state.rng, stack[-1]) for state, stack in playing]
        rows = ((stack, state.memory, state.first, next(state.noise)) for state, stack in playing)
        decision = self._step(inputs := Inputs(*map(np.array, zip(*rows, strict=True))))
        if not (decision.actions if decision.logits is None else decision.logits).isfinite().all():
            raise TaskError("the policy gives NaN or infinity on these levels")
        if not are_legal(self._spaces, inputs.observation[:, -1], decision.actions.numpy()):
            raise TaskError(ILLEGAL_ACTION)
        for (state, _), memory in zip(playing, decision.memory.numpy(), strict=True):
            state.memory, state.first = memory, False
        bounds = self._spaces.bounds
        return list(decision.actions.numpy().clip(*bounds)) if bounds else decision.actions.tolist()

    def _at_random(self, rng: random.Random, frame: np.ndarray) -> Any:
        if bounds := self._spaces.bounds:
            ends = zip(*bounds, strict=True)
            return [
                rng.uniform(a, b) if b - a < 1e29 else min(max(rng.gauss(0, 1), a), b)
                for a, b in ends
            ]
        if not (self._spaces.mask or self._spaces.choices):
            return int(rng.random() * self._spaces.actions)
        drawn = [int(rng.choice(values.tolist())) for values in legal_values(self._spaces, frame)]
        return drawn if self._spaces.choices else drawn[0]


def _noise(
    policy: Policy, rng: np.random.Generator, exploration: Exploration
) -> Iterator[np.ndarray]:
    held = None
    while True:
        block = policy.draw_noise(rng, (_NOISE_DRAWN_AT_ONCE,), exploration)
        held = block[0, : policy.episode_noise] if held is None else held
        block[:, : policy.episode_noise] = held
        yield from block


@dataclass
class _Episode:
    start: Start
    env_seed: int
    state: EpisodeState
    recorder: EpisodeRecorder | None
    discounted: float = 0.0
    discount: float = 1.0


def env_for(policy: Policy | None, env: EnvSpec) -> EnvSpec:
    """A policy that was trained without masks plays without them."""
    return env.without_masks() if policy and not policy.spaces.mask else env


def play(
    policy: Policy | None,
    env: EnvSpec,
    starts: Sequence[Start],
    settings: PlaySettings,
    check_stop: Callable[[], None] = lambda: None,
    record: bool = False,
) -> list[tuple[EpisodeResult, Arrays]]:
    """In the order of `starts`, each with its replay if asked. Without a policy, at random."""
    if (env := env_for(policy, env)).is_endless:
        env = env.model_copy(update={"max_episode_steps": MAX_ENDLESS_STEPS})
    waiting, runner = deque(starts), PolicyRunner(policy, env.spaces, settings)

    def next_episode() -> _Episode | None:
        return _begin(runner, waiting.popleft(), env, settings, record) if waiting else None

    lanes: list[_Lane] = []
    depth = policy.frame_stack if policy else 1
    most_lanes, slots = _LANES_AND_SLOTS[implementation(env.simulator).can_shrink]
    while waiting and len(lanes) < most_lanes:
        lanes.append(_Lane(env, min(slots, len(waiting)), depth, next_episode))
    results: dict[tuple[int, int], tuple[EpisodeResult, Arrays]] = {}
    while lanes := [lane for lane in lanes if any(lane.episodes)]:
        check_stop()
        moves = runner.act([each for lane in lanes for each in lane.in_play()])
        for lane in lanes:
            results |= {ended[0][:2]: ended for ended in lane.step(moves, settings)}
    return [results[start] for start in starts]


class Autopilot:
    """A policy in one episode that someone else steps."""

    def __init__(self, policy: Policy, env: EnvSpec, start: Start, settings: PlaySettings) -> None:
        spaces = policy.spaces
        self._runner = PolicyRunner(policy, spaces, settings)
        self._state = _begin(self._runner, start, env, settings, False).state
        self._stacks = np.zeros((1, policy.frame_stack, *spaces.packed_shape), spaces.frame_dtype)

    def act(self, frames: np.ndarray, overruled_by: Any = None) -> Any:
        """It must see every step's frames, whoever chooses the action."""
        self._stacks = push(self._stacks, frames, np.zeros(1, bool))
        ((_, action),) = self._runner.act([(self._state, self._stacks[0])])
        if overruled_by is None or np.array_equal(action, overruled_by):
            return action
        self._runner.overrule(self._state)
        return overruled_by


class _Unplayable(BadInput, TaskError):
    """It is bad input to a command, and ends a task for good."""


@lru_cache(maxsize=2)
def policy_in(policy_file: bytes) -> Policy:
    """Playing leaves a policy as it is, so one copy serves every episode."""
    try:
        return policy_from_bytes(policy_file)
    except BadInput as error:
        raise _Unplayable(f"cannot open the policy: {error}") from None


def _begin(
    runner: PolicyRunner, start: Start, env: EnvSpec, settings: PlaySettings, record: bool
) -> _Episode:
    rng = random.Random(f"{settings.seed} {start.level} {start.episode}")
    needs_seed = start.level == UNSEEDED or (env.reseeds_episodes and start.episode > 0)
    env_seed = int(rng.random() * (2**31 - 1)) if needs_seed else start.level
    recorder = EpisodeRecorder() if record else None
    return _Episode(start, env_seed, runner.begin(start, rng), recorder)


class _Lane:
    """One batched env, whose slots take the episodes that are waiting."""

    def __init__(
        self, spec: EnvSpec, slots: int, depth: int, next_episode: Callable[[], _Episode | None]
    ) -> None:
        self.episodes: list[_Episode | None] = [None] * slots
        idle_level = UNSEEDED if spec.accepts_unseeded else 0

        def next_level(slot: int) -> int:
            episode = self.episodes[slot] = next_episode()
            return episode.env_seed if episode else idle_level

        self.env = make_env(spec, slots, next_level)
        blank = np.zeros_like(self.env.frames[:, None]).repeat(depth, axis=1)
        self._stacks = push(blank, self.env.frames, np.ones(slots, bool))

    def in_play(self) -> list[tuple[EpisodeState, np.ndarray]]:
        pairs = zip(self.episodes, self._stacks, strict=True)
        return [(episode.state, stack) for episode, stack in pairs if episode]

    def step(
        self, moves: Iterator[ChoiceAndAction], settings: PlaySettings
    ) -> list[tuple[EpisodeResult, Arrays]]:
        """Takes a move for each slot in play, and returns the episodes that end."""
        playing = [(slot, episode) for slot, episode in enumerate(self.episodes) if episode]
        spaces = self.env.spaces
        choices, actions = np.array([idle_actions(spaces, self.env.frames)] * 2)
        for slot, _ in playing:
            choices[slot], actions[slot] = next(moves)
        frames, step, ended = self.env.frames, self.env.step(actions), []
        self._stacks = push(self._stacks, self.env.frames, step.ended)
        for slot, episode in playing:
            reward = float(step.game_rewards[slot])
            episode.discounted += episode.discount * reward
            episode.discount *= settings.gamma
            if episode.recorder:
                episode.recorder.add(frames[slot], choices[slot], actions[slot], reward)
            if step.ended[slot]:
                played = EpisodeResult(
                    *episode.start,
                    episode.env_seed,
                    float(step.returns[slot]),
                    episode.discounted,
                    int(step.lengths[slot]),
                    bool(step.completed[slot]),
                    -1 if step.reported_levels is None else int(step.reported_levels[slot]),
                )
                last = step.last_frames[slot], bool(step.truncated[slot])
                ended.append((played, episode.recorder.finish(*last) if episode.recorder else {}))
        if ended and self.env.can_shrink:
            self._drop_idle_slots()
        return ended

    def _drop_idle_slots(self) -> None:
        busy = np.flatnonzero([bool(episode) for episode in self.episodes])
        if 0 < len(busy) <= 0.8 * self.env.slots:
            self.env.keep(busy)  # type: ignore[attr-defined]
            self.episodes, self._stacks = [self.episodes[slot] for slot in busy], self._stacks[busy]
