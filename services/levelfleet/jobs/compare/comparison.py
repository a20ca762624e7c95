"""Compares methods over their seeds and games, where they took the same tests."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from levelfleet.core.errors import BadInput
from levelfleet.exporting.results import (
    INTERVALS,
    Comparison,
    Curve,
    Estimate,
    MethodResult,
    notes_on,
)
from levelfleet.jobs.compare import statistics
from levelfleet.jobs.compare.runs import Run
from levelfleet.spec.values import suggest

_MOST_STEPS = 50
_THRESHOLDS = 101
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
    runs = _paired(runs)
    games = sorted({run.game for run in runs})
    unlike = [text for g in games for text in _check_same_test([r for r in runs if r.game == g])]
    tables = {
        method: [[run for run in runs if (run.method, run.game) == (method, g)] for g in games]
        for method in dict.fromkeys(run.method for run in runs)
    }
    warnings = [text for name, table in tables.items() for text in _check(name, table, games)]
    warnings += unlike[:1]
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

    def estimate(
        statistic: statistics.Statistic, *of: _Table, is_raw: bool = False, is_rough: bool = False
    ) -> Estimate:
        check_stop()
        return _estimate(statistic, of, is_raw or not is_normalised, interval, is_rough)

    def result(method: str, ours: _Table, aggregates: set[str]) -> MethodResult:
        totals: dict[str, Any] = {
            name: estimate(f, ours) if name in aggregates else None
            for name, f in _AGGREGATES.items()
        }
        return MethodResult(
            method=method,
            seeds=len(ours[0]),
            **totals,
            returns={
                column[0].game: estimate(statistics.mean, [column], is_raw=True) for column in ours
            },
            improves_on={},
        )

    methods, training = [], []
    for method, ours in tables.items():
        improves_on = {
            other: estimate(statistics.probability_of_improvement, ours, theirs, is_rough=True)
            for other, theirs in tables.items()
            if other != method
        }
        found = replace(result(method, ours, aggregates), improves_on=improves_on)
        if found.iqm:
            points = {
                steps: estimate(statistics.interquartile_mean, then, is_rough=True)
                for steps, then in _earlier(ours)
            }
            if len(ends := {run.score.steps for column in ours for run in column}) == 1:
                points[ends.pop()] = found.iqm
            thresholds = _thresholds(_scores([list(runs)], not is_normalised), is_normalised)
            profile = statistics.performance_profile(_scores(ours, not is_normalised), thresholds)
            found = replace(found, iqm_over_steps=_curve(points), profile=profile)
        methods.append(found)
        if trained := _on_training_levels(ours):
            is_whole = len(trained) == len(games)
            training.append(result(method, trained, aggregates if is_whole else set()))
    splits = {game: "train" if game in seen else "held_out" for game in games}
    notes = notes_on(run.score for run in runs)
    return Comparison(games, methods, warnings, interval, notes, splits, training, is_normalised)


def _paired(runs: Sequence[Run]) -> list[Run]:
    """Two jobs that score one policy, on its training levels and on others, make one run."""

    def policy(run: Run) -> object:
        return run.method, run.game, run.policy, run.score.steps, run.wrappers

    lacking = {policy(r) for r in runs if r.score.split == "held_out" and not r.on_training_levels}
    others = {policy(r): r for r in runs if r.score.split == "train" and policy(r) in lacking}
    return [
        replace(run, on_training_levels=other) if other and run.score.split != "train" else run
        for run in runs
        if (other := others.get(policy(run))) is not run
    ]


def _on_training_levels(table: _Table) -> _Table:
    """The games on which every run has such a score."""
    found = [[run.on_training_levels for run in column] for column in table]
    return [list(filter(None, column)) for column in found if all(column)]


def _earlier(table: _Table) -> Iterator[tuple[int, _Table]]:
    """The table at steps at which all its runs were scored, so that no score is interpolated."""
    shared = sorted(set.intersection(*(set(run.earlier) for column in table for run in column)))
    for steps in shared[:: len(shared) // _MOST_STEPS + 1]:
        yield steps, [[run.earlier[steps]() for run in column] for column in table]


def _curve(points: Mapping[int, Estimate]) -> Curve | None:
    estimates = points.values()
    lows = [e.value if e.low is None else e.low for e in estimates]
    highs = [e.value if e.high is None else e.high for e in estimates]
    band = (lows, highs) if lows != highs else ([], [])
    return Curve(list(points), [e.value for e in estimates], *band) if points else None


def _thresholds(scores: np.ndarray, is_normalised: bool) -> np.ndarray:
    low, high = scores.min(), scores.max()
    if is_normalised:  # a few games of Atari score a hundred times what a human does
        low, high = min(low, 0), np.clip(high, 1, max(np.percentile(scores, 90), 2))
    margin = (high - low or 1) / 50
    return np.linspace(low - margin, high + margin, _THRESHOLDS)


def _scores(table: _Table, is_raw: bool) -> np.ndarray:
    field = "mean" if is_raw else "normalised"
    return np.array([[getattr(run.score, field) for run in column] for column in table]).T


def _estimate(
    statistic: statistics.Statistic,
    tables: Sequence[_Table],
    is_raw: bool,
    interval: str,
    is_rough: bool,
) -> Estimate:
    samples = [_scores(table, is_raw) for table in tables]
    design = None
    if interval != "rliable":
        variances, freedoms = np.array([_level_error(*g) for g in zip(*tables, strict=True)]).T
        if not is_raw:
            variances /= np.square([column[0].scale for column in tables[0]])
        policies = [[run.policy for column in table for run in column] for table in tables]
        is_shared = any(len(set(each)) < len(each) for each in policies)
        design = statistics.Design(variances, freedoms, is_shared)
    fewer = {"repetitions": statistics.FEWER_REPETITIONS} if is_rough else {}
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


def _check_same_test(runs: Sequence[Run]) -> list[str]:
    """A wrapper that any policy meets only in its test is a part of the test. Returns warnings."""
    added = dict.fromkeys(wrapper for run in runs for wrapper in run.test_wrappers)
    tests = {
        run.job: run.test
        | {f"the wrapper {each}": "on" if each in run.wrappers else "off" for each in added}
        for run in runs
    }
    if difference := _difference(tests):
        raise BadInput(
            f"the scores on {runs[0].game} come from different tests: {difference}. Choose a "
            "suite that all jobs have, or evaluate their policies on the same env and levels"
        )
    # One that a policy was trained under may be its method, or may change the game.
    wrappers = {run.job: {"wrappers": ", ".join(run.wrappers) or "none"} for run in runs}
    if difference := _difference(wrappers):
        return [f"wrappers from training count as a part of the method, and differ: {difference}"]
    return []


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
