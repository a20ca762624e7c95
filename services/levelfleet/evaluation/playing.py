"""Plays a list of episodes to their ends, so that none is left out for being long.

Each episode has a random stream of its own. So its result depends on the seed, its level and its
number, and not on what is played beside it.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xxhash

from levelfleet.envs import make_env
from levelfleet.envs.base import UNSEEDED, Arrays
from levelfleet.errors import TaskError
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.networks.stacking import push
from levelfleet.plans import Manner, Played, Start
from levelfleet.replays import EpisodeRecorder
from levelfleet.spec.envs import AtariSpec, EnvSpec, ProcgenSpec

# An env steps all of its slots. Small ones can be dropped as the episodes run out.
_LANES, _SLOTS_PER_LANE = 8, 4
_REMEMBERED_OBSERVATIONS = 100_000


@dataclass
class _Episode:
    start: Start
    env_seed: int
    rng: random.Random
    recorder: EpisodeRecorder | None
    discounted: float = 0.0
    discount: float = 1.0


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
    while waiting and len(lanes) < _LANES:
        lanes.append(_Lane(env, min(_SLOTS_PER_LANE, len(waiting)), depth, next_episode))
    chances = _Chances(network, lanes[0].env.spaces.actions, manner.greedy)
    results: dict[tuple[int, int], tuple[Played, Arrays]] = {}
    while lanes := [lane for lane in lanes if any(lane.episodes)]:
        check_stop()
        rows = iter(chances([stack for lane in lanes for stack in lane.stacks_in_play()]))
        for lane in lanes:
            results |= {played[:2]: (played, replay) for played, replay in lane.step(rows, manner)}
    return [results[start] for start in starts]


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

        self.env = make_env(spec, slots, next_level)
        blank = np.zeros_like(self.env.frames[:, None]).repeat(depth, axis=1)
        self._stacks = push(blank, self.env.frames, np.ones(slots, bool))

    def stacks_in_play(self) -> list[np.ndarray]:
        return [
            stack for stack, episode in zip(self._stacks, self.episodes, strict=True) if episode
        ]

    def step(self, chances: Iterator[np.ndarray], manner: Manner) -> list[tuple[Played, Arrays]]:
        """Takes a row of `chances` for each slot in play, and returns the episodes that end."""
        playing = [(slot, episode) for slot, episode in enumerate(self.episodes) if episode]
        choices, actions = np.zeros((2, self.env.slots), np.int32)
        for slot, episode in playing:
            cumulative, draw = next(chances), episode.rng.random
            choices[slot] = actions[slot] = cumulative.searchsorted(draw(), side="right")
            if manner.epsilon and draw() < manner.epsilon:
                actions[slot] = int(draw() * len(cumulative))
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
                ended.append((played, episode.recorder.finish() if episode.recorder else {}))
        return ended


class _Chances:
    """Cumulative probabilities of the actions. A stuck agent sees the same frames over and over."""

    def __init__(self, network: ActorCritic | None, actions: int, greedy: bool) -> None:
        self._network, self._greedy = network, greedy
        self._uniform = np.arange(1, actions + 1) / actions
        self._known: dict[bytes, np.ndarray] = {}

    @torch.inference_mode()
    def __call__(self, stacks: list[np.ndarray]) -> list[np.ndarray]:
        if self._network is None:
            return [self._uniform] * len(stacks)
        if len(self._known) > _REMEMBERED_OBSERVATIONS:
            self._known.clear()
        keys = [xxhash.xxh3_128_digest(np.ascontiguousarray(stack).data) for stack in stacks]
        if new := {k: stack for k, stack in zip(keys, stacks, strict=True) if k not in self._known}:
            logits = self._network(torch.from_numpy(np.array(list(new.values()))))[0].double()
            if not logits.isfinite().all():
                raise TaskError("the policy gives NaN or infinity on these levels")
            if self._greedy:
                logits = torch.nn.functional.one_hot(logits.argmax(dim=1), logits.shape[1]).log()
            cumulative = logits.softmax(dim=1).cumsum(dim=1).numpy()
            self._known.update(zip(new, cumulative / cumulative[:, -1:], strict=True))
        return [self._known[key] for key in keys]
