"""A job's levels as tiles, each with a state and a score."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from levelfleet.core.levels import ALL_LEVELS
from levelfleet.jobs.evaluate.spec import PlaySpec
from levelfleet.jobs.status import Expert, JobStatus
from levelfleet.spec.base import JobSpec
from levelfleet.spec.training import TrainingSpec

PAGE_SIZE = 500
_SHADES = 6
_MOST_UNSCORED = 100_000
_TROUBLE_FIRST = ("failed", "unsolved", "stuck", "running", "cancelled", "queued", "solved")


class Tile(NamedTuple):
    level: int
    state: str
    score: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Grid:
    """One page of tiles."""

    tiles: list[Tile]
    counts: dict[str, int]
    """Of all the job's levels, by state."""
    state: str
    page: int
    pages: int
    by_score: bool
    scores: tuple[float, float] | None
    """The lowest and the highest."""

    def shade(self, tile: Tile) -> str:
        if not self.by_score:
            return tile.state
        if tile.score is None or not self.scores:
            return "queued"
        low, high = self.scores
        share = (tile.score - low) / (high - low) if high > low else float(high > 0)
        return f"shade{round(share * (_SHADES - 1))}"


def grid_of(tiles: list[Tile], state: str = "", page: int = 1, colour: str = "") -> Grid:
    """Levels in trouble come first, so that the first page shows them."""
    rank = defaultdict(int, {name: place for place, name in enumerate(_TROUBLE_FIRST, start=1)})
    counts = dict(sorted(Counter(t.state for t in tiles).items(), key=lambda c: rank[c[0]]))
    scores = [tile.score for tile in tiles if tile.score is not None]
    by_score = bool(scores) and (colour == "score" or not (colour or any(map(rank.get, counts))))
    chosen = [tile for tile in tiles if state in ("", tile.state)]
    pages = max(-(-len(chosen) // PAGE_SIZE), 1)
    if pages > 1:
        chosen.sort(key=lambda tile: rank[tile.state])
    page = min(max(page, 1), pages)
    shown = sorted(chosen[(page - 1) * PAGE_SIZE :][:PAGE_SIZE], key=lambda tile: tile.level)
    extremes = (min(scores), max(scores)) if scores else None
    return Grid(shown, counts, state, page, pages, by_score, extremes)


def tiles_of(job: JobStatus, spec: JobSpec, episodes: Iterable[Mapping[str, Any]]) -> list[Tile]:
    """`episodes` are rows of the job's episodes table, of which only the newest policy's count."""
    if job.progress_unit == "levels":
        return list(map(_expert_tile, job.experts))
    if not isinstance(spec, TrainingSpec | PlaySpec) or spec.env.has_several_games:
        return []
    if job.progress_unit == "trials":
        return []
    suites = None
    if isinstance(spec, TrainingSpec) and spec.evaluation:
        own = spec.env.without_levels()
        suites = {k for k, s in spec.evaluation.suites.items() if s.env.without_levels() == own}
    returns, held_out = defaultdict(list), dict[int, bool]()
    steps = job.scores[-1].steps if job.scores else None
    for row in episodes:
        if row["steps"] == steps and row["level"] >= 0 and (not suites or row["suite"] in suites):
            level = row["env_seed" if spec.env.reports_levels else "level"]  # it is redrawn
            returns[level].append(row["return"])
            held_out[level] = held_out.get(level, True) and row["held_out"]
    if returns and suites != set():
        return [
            Tile(level, "held-out" if held_out[level] else "training", fmean(each))
            for level, each in sorted(returns.items())
        ]
    if isinstance(spec, TrainingSpec) and spec.env.levels != ALL_LEVELS:
        levels = zip(spec.env.levels, range(_MOST_UNSCORED), strict=False)
        return [Tile(level, "training") for level, _ in levels]
    return []


def _expert_tile(expert: Expert) -> Tile:
    if expert.solved or expert.state == "succeeded":
        state = "solved" if expert.solved else "unsolved"
    elif expert.state == "queued" and expert.stage == "search" and expert.steps:
        state = "stuck"  # a turn at searching did not finish it
    else:
        state = expert.state
    score = expert.best_return if expert.greedy_return is None else expert.greedy_return
    note = expert.error or expert.reason or (f"{expert.steps:,} steps" if expert.steps else "")
    return Tile(expert.level, state, score, note)
