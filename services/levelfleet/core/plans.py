"""What the coordinator asks of a task that plays or compares, and what comes back."""

import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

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


@dataclass(frozen=True)
class PlayPlan:
    env: dict[str, Any]
    policy: str
    """A path in the job's folder, or empty for random actions."""
    manner: PlaySettings
    starts: list[Start]
    held_out: list[int]
    """Those of its levels that the policy was never trained on."""
    suite: str = ""
    expert: int | None = None
    output: str = ""
    """Where its replay goes, if it records one."""

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "PlayPlan":
        fields = json.loads(text)
        starts = [Start(*start) for start in fields["starts"]]
        return cls(**fields | {"manner": PlaySettings(**fields["manner"]), "starts": starts})
