"""A task's whole state between two updates."""

from collections.abc import Mapping, Sequence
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
_GROUPS_OF_ARRAYS = ("agent", "curriculum", "acting")
_IN_HEADER = ("updates", "episodes", "recent_returns", "promising", "env_build", "cpu_seconds")


@dataclass(frozen=True)
class BestPolicy:
    """The most robust weights yet that solve an expert's level."""

    raw_return: float
    robustness: float
    weights: Arrays


@dataclass(frozen=True)
class Checkpoint:
    env_build: str
    positions: tuple[ShardPosition, ...] = ()
    updates: int = 0
    episodes: int = 0
    recent_returns: tuple[float, ...] = ()
    promising: bool = False
    """The last update saw the level completed, so an expert's greedy policy is worth a try."""
    agent: Arrays = field(default_factory=dict)
    cpu_seconds: float = 0.0
    best_policy: BestPolicy | None = None
    curriculum: Arrays = field(default_factory=dict)
    acting: Arrays = field(default_factory=dict)
    """With `overlap`: the weights and the levels, one update old, that play the next rollout."""
    experience_of: int | None = None
    """The attempt that saved the agent's experience beside it, if one did."""
    reported_levels: np.ndarray | None = None
    """Those that its envs said they played. None if they are not all known."""
    games: Mapping[str, tuple[int, Sequence[float]]] = field(default_factory=dict)
    """Where there are several: `episodes` and `recent_returns` of each, by its id."""

    def after(self, episodes: Sequence[Ended]) -> tuple["Checkpoint", dict[str, float]]:
        """This state with more episodes on record, and the metrics of those."""
        count, recent, row = _tally(self.episodes, self.recent_returns, episodes)
        return replace(self, episodes=count, recent_returns=recent), row

    def after_games(
        self, episodes: Mapping[str, Sequence[Ended]]
    ) -> tuple["Checkpoint", dict[str, float]]:
        """Likewise by game. Returns of different scales have no common mean."""
        state, row = self.after([episode for each in episodes.values() for episode in each])
        row, games = {name: v for name, v in row.items() if not name.endswith("_return")}, {}
        for game, ended in episodes.items():
            count, recent, own = _tally(*self.games.get(game, (0, ())), ended)
            games[game] = count, recent
            row |= {f"{name}/{game}": value for name, value in own.items()}
        return replace(state, recent_returns=(), games=games), row

    def dumps(self) -> bytes:
        header = {name: getattr(self, name) for name in (*_IN_HEADER, "experience_of")}
        header |= {"games": self.games} if self.games else {}
        header["sequences"] = [position.sequence for position in self.positions]
        states = {str(i): np.frombuffer(p.state, np.uint8) for i, p in enumerate(self.positions)}
        arrays = prefixed("shards", states)
        for name in _GROUPS_OF_ARRAYS:
            arrays |= prefixed(name, getattr(self, name))
        if self.reported_levels is not None:
            arrays["reported_levels"] = self.reported_levels
        if best_policy := self.best_policy:  # the format calls it the champion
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
        found = {name: header[name] for name in _IN_HEADER}
        found |= {name: under(name, arrays) for name in _GROUPS_OF_ARRAYS}
        if scores := header.get("champion"):
            found["best_policy"] = BestPolicy(scores[0], scores[1], under("champion", arrays))
        found["recent_returns"] = tuple(header["recent_returns"])
        found["experience_of"], found["games"] = (
            header.get("experience_of"),
            header.get("games", {}),
        )
        return cls(positions=positions, reported_levels=arrays.get("reported_levels"), **found)


def _tally(
    count: int, recent: Sequence[float], episodes: Sequence[Ended]
) -> tuple[int, tuple[float, ...], dict[str, float]]:
    """The count and the recent returns with these episodes, and their metrics."""
    recent = (*recent, *(episode[0] for episode in episodes))[-_RECENT_EPISODES:]
    row: dict[str, float] = {"episodes": count + len(episodes)}
    row |= {"mean_return": fmean(recent)} if recent else {}
    row |= dict(zip(_MEANS, map(fmean, zip(*episodes, strict=True)), strict=False))
    return count + len(episodes), recent, row
