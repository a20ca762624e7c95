"""Episodes of a fixed policy: which to play, how, and what came of each."""

from dataclasses import dataclass
from typing import NamedTuple

MAX_ENDLESS_STEPS = 27_000
"""Where episodes are cut in an env that has no time limit. It is Atari's limit."""


class Start(NamedTuple):
    level: int
    episode: int
    """Counts from 0 within the level."""


class EpisodeResult(NamedTuple):
    level: int
    episode: int
    env_seed: int
    """What the env was reset with: the level, unless each episode needs a seed of its own."""
    raw_return: float
    discounted_return: float
    length: int
    completed: bool
    reported_level: int = -1
    """The level that the env says it played, or -1 if it does not say."""
    held_out: bool = False


@dataclass(frozen=True)
class PlaySettings:
    """How a policy is played."""

    seed: int = 0
    greedy: bool = False
    epsilon: float | None = None
    """By default the policy's own, unless it is greedy."""
    gamma: float = 1.0
    adapt: int = 0
    """Updates that it makes on a level before it plays there."""
