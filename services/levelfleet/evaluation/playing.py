"""Plays a list of episodes to their ends, so that none is left out for being long.

Each episode has a random stream of its own. So its result depends on the seed, its level and its
number, and not on what is played beside it.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from levelfleet.envs import make_env
from levelfleet.envs.base import UNSEEDED, Arrays
from levelfleet.envs.procgen import ProcgenEnv
from levelfleet.errors import TaskError
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.plans import Manner, Played, Start
from levelfleet.replays import EpisodeRecorder
from levelfleet.spaces import Spaces
from levelfleet.spec.envs import AtariSpec, EnvSpec, ProcgenSpec
from levelfleet.stacking import push

# An env steps all of its slots. As episodes run out, one that can shrinks, and others are dropped.
_LANES_AND_SLOTS = {True: (1, 64), False: (8, 4)}
_REMEMBERED_OBSERVATIONS = 100_000
_Move = tuple[Any, Any]
"""What the policy chose, and what is played."""


@dataclass
class _Episode:
    start: Start
    env_seed: int
    rng: random.Random
    recorder: EpisodeRecorder | None
    discounted: float = 0.0
    discount: float = 1.0
    memory: Tensor | None = None
    pending: deque[int] = field(default_factory=deque)
    """What is left of a macro."""


def play(
    network: ActorCritic | None,
    env: EnvSpec,
    starts: Sequence[Start],
    manner: Manner,
    check_stop: Callable[[], None] = lambda: None,
    record: bool = False,
) -> list[tuple[Played, Arrays]]:
    """In the order of `starts`, each with its replay if asked. Without a network, at random."""
    waiting = deque(starts)

    def next_episode() -> _Episode | None:
        return _begin(waiting.popleft(), env, manner, record) if waiting else None

    lanes: list[_Lane] = []
    depth = network.frame_stack if network else 1
    most_lanes, slots = _LANES_AND_SLOTS[_can_shrink(env)]
    while waiting and len(lanes) < most_lanes:
        lanes.append(_Lane(env, min(slots, len(waiting)), depth, next_episode))
    player = _Player(network, lanes[0].env.spaces, manner)
    results: dict[tuple[int, int], tuple[Played, Arrays]] = {}
    while lanes := [lane for lane in lanes if any(lane.episodes)]:
        check_stop()
        moves = player.moves([each for lane in lanes for each in lane.in_play()])
        for lane in lanes:
            results |= {played[:2]: (played, replay) for played, replay in lane.step(moves, manner)}
    return [results[start] for start in starts]


class Pilot:
    """A policy in one episode that someone else steps."""

    def __init__(self, network: ActorCritic, env: EnvSpec, start: Start, manner: Manner) -> None:
        spaces = network.spaces
        self._episode, self._player = (
            _begin(start, env, manner, False),
            _Player(network, spaces, manner),
        )
        self._stacks = np.zeros((1, network.frame_stack, *spaces.frame_shape), spaces.frame_dtype)

    def act(self, frames: np.ndarray, overruled_by: Any = None) -> Any:
        """It must see every step's frames, whoever chooses the action."""
        self._stacks = push(self._stacks, frames, np.zeros(1, bool))
        ((_, action),) = self._player.moves([(self._episode, self._stacks[0])])
        if overruled_by is None or np.array_equal(action, overruled_by):
            return action
        self._episode.pending.clear()
        return overruled_by


def _can_shrink(env: EnvSpec) -> bool:
    return isinstance(env, ProcgenSpec) and not env.use_generated_assets


def _begin(start: Start, env: EnvSpec, manner: Manner, record: bool) -> _Episode:
    rng = random.Random(f"{manner.seed} {start.level} {start.episode}")
    # An Atari seed fixes all chance in the game, so its episodes would otherwise be one episode.
    needs_seed = start.level == UNSEEDED or (isinstance(env, AtariSpec) and start.episode > 0)
    env_seed = int(rng.random() * (2**31 - 1)) if needs_seed else start.level
    return _Episode(start, env_seed, rng, EpisodeRecorder() if record else None)


class _Lane:
    def __init__(
        self, spec: EnvSpec, slots: int, depth: int, next_episode: Callable[[], _Episode | None]
    ) -> None:
        self.episodes: list[_Episode | None] = [None] * slots
        idle_level = 0 if isinstance(spec, ProcgenSpec) else UNSEEDED

        def next_level(slot: int) -> int:
            episode = self.episodes[slot] = next_episode()
            return episode.env_seed if episode else idle_level

        self.env, self._can_shrink = make_env(spec, slots, next_level), _can_shrink(spec)
        blank = np.zeros_like(self.env.frames[:, None]).repeat(depth, axis=1)
        self._stacks = push(blank, self.env.frames, np.ones(slots, bool))

    def in_play(self) -> list[tuple[_Episode, np.ndarray]]:
        pairs = zip(self.episodes, self._stacks, strict=True)
        return [(episode, stack) for episode, stack in pairs if episode]

    def step(self, moves: Iterator[_Move], manner: Manner) -> list[tuple[Played, Arrays]]:
        """Takes a move for each slot in play, and returns the episodes that end."""
        playing = [(slot, episode) for slot, episode in enumerate(self.episodes) if episode]
        spaces, shape = self.env.spaces, (2, self.env.slots)
        choices, actions = (
            np.zeros((*shape, spaces.actions), np.float32)
            if spaces.bounds
            else np.zeros(shape, np.int32)
        )
        for slot, _ in playing:
            choices[slot], actions[slot] = next(moves)
        frames, step, ended = self.env.frames, self.env.step(actions), []
        self._stacks = push(self._stacks, self.env.frames, step.ended)
        for slot, episode in playing:
            reward = float(step.rewards[slot])
            episode.discounted += episode.discount * reward
            episode.discount *= manner.gamma
            if episode.recorder:
                episode.recorder.add(frames[slot], choices[slot], actions[slot], reward)
            if step.ended[slot]:
                played = Played(
                    *episode.start,
                    episode.env_seed,
                    float(step.returns[slot]),
                    episode.discounted,
                    int(step.lengths[slot]),
                    bool(step.completed[slot]),
                )
                is_cut = bool(step.truncated[slot])
                ended.append((played, episode.recorder.finish(is_cut) if episode.recorder else {}))
        if ended and self._can_shrink:
            self._drop_idle_slots()
        return ended

    def _drop_idle_slots(self) -> None:
        busy = np.flatnonzero([bool(episode) for episode in self.episodes])
        if 0 < len(busy) <= 0.8 * self.env.slots:
            assert isinstance(self.env, ProcgenEnv)
            self.env.keep(busy)
            self.episodes, self._stacks = [self.episodes[slot] for slot in busy], self._stacks[busy]


class _Player:
    def __init__(self, network: ActorCritic | None, spaces: Spaces, manner: Manner) -> None:
        self._network, self._spaces, self._epsilon = network, spaces, manner.epsilon
        self._greedy = manner.greedy or bool(network and network.head_spec.is_greedy)
        self._known: dict[bytes, np.ndarray] = {}

    def moves(self, playing: Sequence[tuple[_Episode, np.ndarray]]) -> Iterator[_Move]:
        for (episode, _), row in zip(playing, self._rows(playing), strict=True):
            choice = action = self._choose(episode, row)
            if self._epsilon and episode.rng.random() < self._epsilon:
                action = self._at_random(episode.rng)
                episode.pending.clear()
            yield choice, action

    def _choose(self, episode: _Episode, row: np.ndarray | None) -> Any:
        network, rng = self._network, episode.rng
        if network is None or row is None:
            return self._at_random(rng)
        if bounds := self._spaces.bounds:
            if self._greedy:
                return network.distribution.mode(row).clip(*bounds)
            noise = np.random.default_rng(rng.getrandbits(64))
            return network.distribution.sample(row, noise).clip(*bounds)
        choice = int(row.searchsorted(rng.random(), side="right"))
        return network.macros.play(choice, episode.pending) if network.macros else choice

    def _at_random(self, rng: random.Random) -> Any:
        if bounds := self._spaces.bounds:
            ends = zip(*bounds, strict=True)
            return [
                rng.uniform(a, b) if b - a < 1e29 else min(max(rng.gauss(0, 1), a), b)
                for a, b in ends
            ]
        return int(rng.random() * self._spaces.actions)

    def _rows(self, playing: Sequence[tuple[_Episode, np.ndarray]]) -> Sequence[np.ndarray | None]:
        if self._network is None:
            return [None] * len(playing)
        if not self._network.is_reactive:
            return list(self._think(self._network, playing))
        # A stuck agent sees the same frames over and over.
        if len(self._known) > _REMEMBERED_OBSERVATIONS:
            self._known.clear()
        keys = [xxhash.xxh3_128_digest(np.ascontiguousarray(stack).data) for _, stack in playing]
        if new := {k: each for k, each in zip(keys, playing, strict=True) if k not in self._known}:
            self._known.update(
                zip(new, self._think(self._network, list(new.values())), strict=True)
            )
        return [self._known[key] for key in keys]

    @torch.inference_mode()
    def _think(
        self, network: ActorCritic, playing: Sequence[tuple[_Episode, np.ndarray]]
    ) -> np.ndarray:
        """For each, the cumulative chances of discrete actions, or else the policy's outputs."""
        episodes, stacks = zip(*playing, strict=True)
        memory, blank = torch.empty(len(stacks), 0), torch.zeros(network.memory_size)
        if network.memory_size:
            memory = torch.stack([blank if e.memory is None else e.memory for e in episodes])
        skills = torch.tensor([sum(e.start) % (network.head_spec.skills or 1) for e in episodes])
        outputs, memory = network.decide(torch.from_numpy(np.array(stacks)), memory, skills)
        for episode, row in zip(episodes, memory if network.memory_size else (), strict=False):
            episode.memory = row
        if not outputs.isfinite().all():
            raise TaskError("the policy gives NaN or infinity on these levels")
        if self._spaces.bounds:
            return outputs.numpy()
        logits = outputs.double()
        if self._greedy:
            logits = torch.nn.functional.one_hot(logits.argmax(dim=1), logits.shape[1]).log()
        cumulative = logits.softmax(dim=1).cumsum(dim=1).numpy()
        return cumulative / cumulative[:, -1:]
