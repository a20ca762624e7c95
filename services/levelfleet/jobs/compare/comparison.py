"""Compares methods over their seeds and games, where they took the same tests."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from levelfleet.core.errors import BadInput
from levelfleet.exporting.results import INTERVALS, Comparison, Estimate, MethodResult, notes_on
from levelfleet.jobs.compare import statistics
from levelfleet.jobs.compare.runs import Run
from levelfleet.spec.values import suggest

_PAIRWISE_REPETITIONS = 2000
_AGGREGATES = {
    "iqm": statistics.interquartile_mean,
    "mean": statistics.mean,
    "optimality_gap": statistics.optimality_gap,
}

_Table = list[list[Run]]
"""One method's runs, game by game."""


def compare(
    runs: Sequence[Run],
    interval: str = INTERVALS[0],
    check_stop: Callable[[], None] = lambda: None,
) -> Comparison:
    if interval not in INTERVALS:
        raise BadInput(f"there is no interval {interval[:60]!r}; {suggest(interval, INTERVALS)}")
    games = sorted({run.game for run in runs})
    for game in games:
        _check_same_test([run for run in runs if run.game == game])
    tables = {
        method: [[run for run in runs if (run.method, run.game) == (method, g)] for g in games]
        for method in dict.fromkeys(run.method for run in runs)
    }
    warnings = [text for name, table in tables.items() for text in _check(name, table, games)]
    if seen := sorted({run.game for run in runs if run.score.split != "held_out"}):
        warnings.append(f"these are scores on training levels: {', '.join(seen)}")
    is_normalised = all(run.score.normalised is not None for run in runs)
    aggregates = set(_AGGREGATES)
    if not is_normalised:
        aggregates = {"iqm", "mean"} if len(games) == 1 else set()
        warnings.append(
            "no normalisation is published for some games, so returns are raw and there is no "
            + ("optimality gap" if aggregates else "aggregate over the games")
        )
    elif 0 < len(seen) < len(games):
        aggregates = set()
        warnings.append("training and held-out scores make no aggregate; compare them apart")

    def estimate(statistic: statistics.Statistic, *of: _Table, is_raw: bool = False) -> Estimate:
        check_stop()
        return _estimate(statistic, of, is_raw or not is_normalised, interval)

    methods = [
        MethodResult(
            method=method,
            seeds=len(ours[0]),
            **{k: estimate(f, ours) if k in aggregates else None for k, f in _AGGREGATES.items()},
            returns={
                game: estimate(statistics.mean, [column], is_raw=True)
                for game, column in zip(games, ours, strict=True)
            },
            improves_on={
                other: estimate(statistics.probability_of_improvement, ours, theirs)
                for other, theirs in tables.items()
                if other != method
            },
        )
        for method, ours in tables.items()
    ]
    return Comparison(games, methods, warnings, interval, notes_on(run.score for run in runs))


def _estimate(
    statistic: statistics.Statistic, tables: Sequence[_Table], is_raw: bool, interval: str
) -> Estimate:
    field = "mean" if is_raw else "normalised"
    samples = [np.array([[getattr(r.score, field) for r in g] for g in t]).T for t in tables]
    design = None
    if interval != "rliable":
        variances, freedoms = np.array([_level_error(*g) for g in zip(*tables, strict=True)]).T
        if not is_raw:
            variances /= np.square([column[0].scale for column in tables[0]])
        policies = [[run.policy for column in table for run in column] for table in tables]
        is_shared = any(len(set(each)) < len(each) for each in policies)
        design = statistics.Design(variances, freedoms, is_shared)
    fewer = {"repetitions": _PAIRWISE_REPETITIONS} if len(tables) > 1 else {}
    return statistics.estimate(statistic, *samples, design=design, **fewer)


def _level_error(ours: Sequence[Run], theirs: Sequence[Run] = ()) -> tuple[float, int]:
    """The variance that one game's levels give our mean return less theirs, and its freedom.

    A level's effects add up over the runs that played it, and cancel between the two methods.
    """
    effects: dict[object, float] = defaultdict(float)
    for sign, runs in ((1, ours), (-1, theirs)):
        for run in runs:
            for level, effect in run.level_effects.items():
                effects[level] += sign * effect / len(runs)
    freedom = max(len(effects) - 1, 1)
    return sum(effect**2 for effect in effects.values()) * len(effects) / freedom, freedom


def _check_same_test(runs: Sequence[Run]) -> None:
    if difference := _difference({run.job: run.test for run in runs}):
        raise BadInput(
            f"the scores on {runs[0].game} come from different tests: {difference}. Choose a "
            "suite that all jobs have, or evaluate their policies on the same env and levels"
        )


def _check(method: str, table: _Table, games: Sequence[str]) -> list[str]:
    """Refuses a table with holes, or whose runs are not seeds of one method. Returns warnings."""
    if len(set(map(len, table))) > 1:
        counts = ", ".join(f"{len(runs)} on {g}" for g, runs in zip(games, table, strict=True))
        raise BadInput(f"{method} needs equally many runs on every game, but has {counts}")
    for game, runs in zip(games, table, strict=True):
        jobs: dict[object, str] = {}
        for run in runs:
            if (seed := run.job if run.seed is None else run.seed) in jobs:
                raise BadInput(
                    f"jobs {jobs[seed]} and {run.job} are both {method} on {game} with the same "
                    "training seed; leave one out, or name the methods as NAME=ID,ID"
                )
            jobs[seed] = run.job
        is_named = all(run.is_named for run in runs)
        if not is_named and (difference := _difference({run.job: run.training for run in runs})):
            raise BadInput(
                f"the runs of {method} on {game} are not seeds of one method: {difference}. "
                "Name the methods as NAME=ID,ID"
            )
    warnings = []
    if difference := _difference({run.job: run.training for runs in table for run in runs}):
        warnings.append(f"the runs of {method} differ in more than game and seed: {difference}")
    if len(table[0]) == 1:
        warnings.append(f"{method} has one seed, so it gets no interval")
    return warnings


def _difference(by_job: Mapping[str, Mapping[str, Any]]) -> str | None:
    """The first fact on which two jobs disagree."""
    first: dict[str, tuple[str, Any]] = {}
    for job, facts in by_job.items():
        for name, value in facts.items():
            other, theirs = first.setdefault(name, (job, value))
            if theirs != value:
                return f"job {other} has {name} {theirs!s:.60}, and job {job} has {value!s:.60}"
    return None
