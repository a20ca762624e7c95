"""Where the episodes that PSE compares come from: replays, experts or random actions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePath

import numpy as np

from levelfleet.algorithms.base import Setup
from levelfleet.algorithms.parts.demonstrations import input_paths
from levelfleet.algorithms.parts.pse.spec import PSESpec
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.errors import TaskError
from levelfleet.core.levels import LevelSet
from levelfleet.envs.replays import Replays, Trajectory, unpack_trajectory
from levelfleet.policies.file import policy_from_bytes
from levelfleet.policies.playing import play
from levelfleet.policies.policy import Policy

DrawPair = Callable[[np.random.Generator], list[Trajectory]]
"""Gives an episode of each of two different levels."""
_EXPERTS_IN_MEMORY = 256


def level_pairs(spec: PSESpec, setup: Setup) -> DrawPair:
    if spec.replays:
        return _stored(setup.replays[spec.replays], spec.max_steps, setup.warn)
    env, read = setup.job.env, setup.read_file
    files = input_paths(spec.experts, read) if spec.experts else ()
    paths = {int(PurePath(path).stem): path for path in files}
    levels = LevelSet.parse(list(paths)) if paths else env.levels
    short = env.model_copy(update={"max_episode_steps": spec.max_steps})

    @lru_cache(maxsize=_EXPERTS_IN_MEMORY)
    def expert(level: int) -> Policy | None:
        return policy_from_bytes(read(paths[level])) if paths else None

    def fresh(level: int, rng: np.random.Generator) -> Trajectory:
        settings = PlaySettings(int(rng.integers(2**62)), greedy=True, epsilon=spec.epsilon)
        (episode,) = play(expert(level), short, [Start(level, 0)], settings, record=True)
        return unpack_trajectory(*episode, env.spaces)

    return lambda rng: [fresh(levels[i], rng) for i in _two_of(len(levels), rng)]


def _stored(replays: Replays, max_steps: int, warn: Callable[[str], None]) -> DrawPair:
    """Where the game has levels to complete and some were, only those episodes are used."""
    episodes, by_level = replays.episodes, defaultdict(list)
    any_completed = any(episode.completed for episode in episodes)
    for index, episode in enumerate(episodes):
        if episode.completed or not any_completed:
            by_level[episode.level].append(index)
    if unsolved := set(replays.levels) - set(by_level):
        warn(f"pse leaves out the levels that no replay completes: {LevelSet.parse(unsolved)}")
    usable = list(by_level.values())

    def window(level: int, rng: np.random.Generator) -> Trajectory:
        """The metric takes memory for every pair of steps."""
        whole = replays[rng.choice(usable[level])]
        begin = rng.integers(max(len(whole.actions) - max_steps, 0) + 1)
        names = ("frames", "actions", "choices", "rewards")
        return replace(whole, **{n: getattr(whole, n)[begin : begin + max_steps] for n in names})

    return lambda rng: [window(level, rng) for level in _two_of(len(usable), rng)]


def _two_of(count: int, rng: np.random.Generator) -> list[int]:
    if count < 2:
        raise TaskError(f"pse compares two solved levels, but its source has {count}")
    return rng.choice(count, 2, replace=False).tolist()
