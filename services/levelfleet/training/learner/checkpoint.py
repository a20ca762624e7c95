"""A task's whole state between two updates."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from levelfleet.core.formats.policy import CHECKPOINT_FORMAT
from levelfleet.core.formats.tensors import Arrays, prefixed, under
from levelfleet.core.unroll import ShardPosition

Ended = tuple[float, int, bool]
"""An episode's raw return, its length, and whether it was completed."""

_MEANS = ("episode_return", "episode_length", "episode_completed")
_RECENT_EPISODES = 100


@dataclass(frozen=True)
class BestPolicy:
    """The most robust weights yet that solve an expert's level."""

    raw_return: float
    robustness: float
    weights: Arrays


@dataclass(frozen=True)
class Checkpoint:
    updates: int
    episodes: int
    recent_returns: tuple[float, ...]
    promising: bool
    """The last update saw the level completed, so an expert's greedy policy is worth a try."""
    env_build: str
    positions: tuple[ShardPosition, ...]
    agent: Arrays
    cpu_seconds: float = 0.0
    best_policy: BestPolicy | None = None
    curriculum: Arrays = field(default_factory=dict)
    acting: Arrays = field(default_factory=dict)
    """With `overlap`: the weights and the levels, one update old, that play the next rollout."""
    experience_of: int | None = None
    """The attempt that saved the agent's experience beside it, if one did."""
    reported_levels: np.ndarray | None = None
    """Those that its envs said they played. None if they are not all known."""

    def after(self, episodes: Sequence[Ended]) -> tuple["Checkpoint", dict[str, float]]:
        """This state with more episodes on record, and the metrics of those."""
        recent = (*self.recent_returns, *(episode[0] for episode in episodes))[-_RECENT_EPISODES:]
        state = replace(self, episodes=self.episodes + len(episodes), recent_returns=recent)
        row: dict[str, float] = {"episodes": state.episodes}
        row |= {"mean_return": fmean(recent)} if recent else {}
        row |= dict(zip(_MEANS, map(fmean, zip(*episodes, strict=True)), strict=False))
        return state, row

    def dumps(self) -> bytes:
        header = {
            "updates": self.updates,
            "episodes": self.episodes,
            "recent_returns": self.recent_returns,
            "promising": self.promising,
            "env_build": self.env_build,
            "cpu_seconds": self.cpu_seconds,
            "experience_of": self.experience_of,
            "sequences": [position.sequence for position in self.positions],
        }
        states = {str(i): np.frombuffer(p.state, np.uint8) for i, p in enumerate(self.positions)}
        arrays = prefixed("agent", self.agent) | prefixed("shards", states)
        arrays |= prefixed("curriculum", self.curriculum) | prefixed("acting", self.acting)
        if self.reported_levels is not None:
            arrays["reported_levels"] = self.reported_levels
        if best_policy := self.best_policy:
            header["champion"] = best_policy.raw_return, best_policy.robustness
            arrays |= prefixed("champion", best_policy.weights)
        return CHECKPOINT_FORMAT.dumps(header, arrays)

    @classmethod
    def loads(cls, data: bytes) -> "Checkpoint":
        header, arrays = CHECKPOINT_FORMAT.loads(data)
        positions = tuple(
            ShardPosition(sequence, arrays[f"shards/{shard}"].tobytes())
            for shard, sequence in enumerate(header["sequences"])
        )
        best_policy = None
        if scores := header.get("champion"):
            best_policy = BestPolicy(scores[0], scores[1], under("champion", arrays))
        return cls(
            updates=header["updates"],
            episodes=header["episodes"],
            recent_returns=tuple(header["recent_returns"]),
            promising=header["promising"],
            env_build=header["env_build"],
            positions=positions,
            agent=under("agent", arrays),
            cpu_seconds=header["cpu_seconds"],
            best_policy=best_policy,
            curriculum=under("curriculum", arrays),
            acting=under("acting", arrays),
            experience_of=header.get("experience_of"),
            reported_levels=arrays.get("reported_levels"),
        )
