"""Compares methods over their seeds and games, from the summaries of their evaluations."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from levelfleet.errors import BadInput
from levelfleet.evaluation import statistics
from levelfleet.evaluation.results import Comparison, MethodResult, Score, Summary
from levelfleet.evaluation.statistics import estimate

_PAIRWISE_REPETITIONS = 2000

_Runs = dict[str, list[tuple[Summary, Score]]]
"""Of one method, by game."""


def compare(
    summaries: Sequence[Summary],
    suite: str | None = None,
    check_stop: Callable[[], None] = lambda: None,
) -> Comparison:
    by_method: dict[str, _Runs] = defaultdict(lambda: defaultdict(list))
    chosen = [(summary, _final_score(summary, suite)) for summary in summaries]
    for summary, score in chosen:
        game = f"{score.env} {score.mode if score.mode != 'easy' else ''}".strip()
        by_method[summary.method][game].append((summary, score))
    games = sorted({game for runs in by_method.values() for game in runs})
    warnings = [text for name, runs in by_method.items() for text in _check(name, runs, games)]
    if seen := [summary.job for summary, score in chosen if score.split != "held_out"]:
        warnings.append(
            f"these have no held-out levels, so training levels count: {', '.join(seen)}"
        )
    is_normalised = all(score.normalised is not None for _, score in chosen)
    if not is_normalised:
        warnings.append("no normalisation is published for some games, so returns are raw")

    def table(runs: _Runs, field: str) -> np.ndarray:
        return np.array([[getattr(score, field) for _, score in runs[game]] for game in games]).T

    scores = {
        m: table(runs, "normalised" if is_normalised else "mean") for m, runs in by_method.items()
    }
    methods = []
    for method, ours in scores.items():
        check_stop()
        raw = table(by_method[method], "mean")
        methods.append(
            MethodResult(
                method=method,
                seeds=len(ours),
                iqm=estimate(statistics.interquartile_mean, ours),
                mean=estimate(statistics.mean, ours),
                optimality_gap=estimate(statistics.optimality_gap, ours),
                returns={g: estimate(statistics.mean, raw[:, [i]]) for i, g in enumerate(games)},
                improves_on={
                    other: estimate(
                        statistics.probability_of_improvement,
                        *(ours, theirs),
                        repetitions=_PAIRWISE_REPETITIONS,
                    )
                    for other, theirs in scores.items()
                    if other != method
                },
            )
        )
    return Comparison(games, methods, warnings)


def _final_score(summary: Summary, suite: str | None) -> Score:
    """That of the newest policy, on held-out levels if there are any."""
    scores = [score for score in summary.scores if suite in (None, score.suite)]
    if not scores:
        suites = ", ".join(dict.fromkeys(score.suite for score in summary.scores))
        raise BadInput(f"job {summary.job} has no suite {str(suite)[:60]!r}; it has {suites}")
    steps = max(score.steps for score in scores)
    newest = [score for score in scores if score.steps == steps]
    best = [score for score in newest if score.split == "held_out"] or newest
    if len(best) > 1:
        suites = ", ".join(score.suite for score in best)
        raise BadInput(f"job {summary.job} has several suites; choose one of {suites}")
    return best[0]


def _check(method: str, runs: _Runs, games: Sequence[str]) -> list[str]:
    """Refuses a table with holes, or with one run in it twice. Returns warnings."""
    if len({len(runs.get(game, ())) for game in games}) > 1:
        counts = ", ".join(f"{len(runs.get(game, ()))} on {game}" for game in games)
        raise BadInput(f"{method} needs equally many runs on every game, but has {counts}")
    for game, found in runs.items():
        jobs: dict[object, str] = {}
        for summary, _ in found:
            run = summary.job if summary.training_seed is None else summary.training_seed
            if run in jobs:
                raise BadInput(
                    f"jobs {jobs[run]} and {summary.job} are both {method} on {game} with the same "
                    "training seed; leave one out, or name the methods as NAME=ID,ID"
                )
            jobs[run] = summary.job
    warnings = []
    if len({summary.recipe for found in runs.values() for summary, _ in found}) > 1:
        warnings.append(f"the runs of {method} differ in more than their game and seed")
    if len(runs[games[0]]) == 1:
        warnings.append(f"{method} has one seed, so it gets no interval")
    return warnings
