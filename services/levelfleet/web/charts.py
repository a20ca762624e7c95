"""What is plotted of jobs, as plain data. Pages and figures both draw it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from levelfleet.core.formats.metrics import NORMALISED_RETURN, Row
from levelfleet.core.formats.trials import Trial, ranked
from levelfleet.exporting.results import Comparison, Curve, Score, notes_on, suites_of_several_games
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.envs import is_several_games, listed_ids
from levelfleet.spec.training import TrainingSpec

COLOURS = ("#2a78d6", "#e0721b", "#1a9c6f", "#c2497f", "#7a5fd0", "#a8861a", "#3aa6c4", "#7d7d7d")
MOST_POINTS = 300
_DIAGNOSTICS = {
    "steps_per_second": ("Steps a second", "steps/s in each update"),
    "entropy": ("Entropy", "nats"),
    "value_loss": ("Value loss", "mean loss in each update"),
    "q_loss": ("Q loss", "mean loss in each update"),
    "approx_kl": ("Approximate KL", "nats"),
    "episode_length": ("Episode length", "steps, mean in each update"),
    "policy_lag": ("Policy lag", "updates"),
}
_RUNNING_MEAN = "The training curve is a running mean of the last 100 episodes"


@dataclass(frozen=True)
class Series:
    label: str
    xs: Sequence[float]
    ys: Sequence[float]
    colour: str = COLOURS[0]
    has_marks: bool = False
    is_dashed: bool = False
    band: tuple[Sequence[float], Sequence[float]] | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    series: Sequence[Series]
    has_y_axis: bool = True
    notes: Sequence[str] = ()
    y_label: str = ""


class Run(NamedTuple):
    job: JobStatus
    rows: Sequence[Row]
    spec: TrainingSpec


def job_charts(job: JobStatus, rows: Sequence[Row]) -> list[Chart]:
    """Its results. `rows` are its metrics."""
    notes = notes_on(job.scores)
    charts = [_return_chart("Return", _returns(job, rows), notes)]
    if len(games := _games(job)) > 1:
        curves, unit = _normalised_returns(job, rows), "mean normalised return"
        charts = [replace(_return_chart("Normalised return", curves, ()), y_label=unit)]
        for game in games:
            curves, own = _returns(job, rows, game), _notes(job.scores, game)
            charts.append(_return_chart(f"Return on {game}", curves, own))
    if seconds := sorted(e.cpu_seconds for e in job.experts if e.solved):
        solved = _thinned("solved", [0, *seconds], range(len(seconds) + 1))
        axis = "CPU seconds given to a level"
        charts.append(Chart("Levels solved", axis, [solved], y_label="levels"))
    for game in games:
        curves = _coloured(_by_level(job, game))
        if not seconds or any(series.ys[0] < series.ys[-1] for series in curves):
            title = "Return by level" + f" on {game}" * (len(games) > 1)
            own = _notes(job.scores, game)
            charts.append(Chart(title, "levels, worst first", curves, notes=own, y_label="return"))
    if job.comparison:
        charts += [_intervals(job.comparison), *comparison_charts(job.comparison).values()]
    return [chart for chart in charts + _trial_charts(job.trials) if chart.series]


def _by_level(job: JobStatus, game: str) -> list[Series]:
    splits = defaultdict(list)
    for result in (result for result in job.results if result.env == game):
        splits["held out" if result.held_out else "training"].append(float(np.mean(result.returns)))
    if returns := [e.greedy_return for e in job.experts if e.greedy_return is not None]:
        splits["experts"] = returns
    return [_thinned(k, range(1, len(v) + 1), sorted(v)) for k, v in splits.items()]


def _trial_charts(trials: Sequence[Trial]) -> list[Chart]:
    leading = [trial for trial in ranked(trials)[: len(COLOURS)] if trial.scores]
    curves = [Series(f"trial {t.number}", t.checks, t.scores, has_marks=True) for t in leading]
    complete = [trial for trial in trials if trial.state == "complete"]
    numbers, scores = [t.number for t in complete], [t.scores[-1] for t in complete]
    best = Series("best so far", numbers, list(accumulate(scores, max)), has_marks=True)
    y = "validation score"
    return [
        Chart("The leading trials", "steps", _coloured(curves), y_label=y),
        Chart("The best so far", "trial", [best] if complete else [], y_label=y),
    ]


def _return_chart(title: str, curves: Sequence[Series], notes: Sequence[str]) -> Chart:
    smoothing = [_RUNNING_MEAN] * any(curve.label == "training" for curve in curves)
    return Chart(title, "steps", _coloured(curves), True, [*smoothing, *notes], "mean return")


def comparison_charts(comparison: Comparison) -> dict[str, Chart]:
    """Those of Agarwal et al. (2021) that it has the data for: `iqm` and `profiles`."""

    def lines(curves: Sequence[Curve | None], most_marks: int) -> list[Series]:
        return [
            Series(
                method.method,
                curve.xs,
                curve.values,
                COLOURS[place % len(COLOURS)],
                has_marks=len(curve.xs) <= most_marks,
                is_dashed=place // len(COLOURS) % 2 == 1,
                band=(curve.lows, curve.highs) if curve.lows else None,
            )
            for place, (method, curve) in enumerate(zip(comparison.methods, curves, strict=True))
            if curve
        ]

    levels = "held-out" if comparison.split == "held_out" else "training"
    score = f"{levels} {'score' if comparison.is_normalised else 'return'}"
    charts, notes = {}, comparison.notes
    over_steps = lines([m.iqm_over_steps for m in comparison.methods], most_marks=30)
    if any(len(series.xs) > 1 for series in over_steps):
        title = f"IQM over steps, with {comparison.interval} 95% intervals"
        charts["iqm"] = Chart(title, "steps", over_steps, notes=notes, y_label=f"IQM of {score}")
    if profiles := lines([m.profile for m in comparison.methods], most_marks=0):
        title, y_label = "Performance profiles, with rliable 95% bands", "share of runs above τ"
        charts["profiles"] = Chart(title, f"{score} τ", profiles, notes=notes, y_label=y_label)
    return charts


def diagnostic_charts(rows: Sequence[Row]) -> list[Chart]:
    found = ((_column(title, rows, key), unit) for key, (title, unit) in _DIAGNOSTICS.items())
    return [Chart(s.label, "steps", [s], y_label=unit) for s, unit in found if any(s.ys)]


def method_charts(runs: Sequence[Run]) -> list[Chart]:
    """For each env: every method's mean over its seeds, within the band of their range."""
    labels = _method_labels(runs)
    methods = list(dict.fromkeys(labels))
    curves: dict[str, dict[tuple[str, str], list[Series]]] = defaultdict(lambda: defaultdict(list))
    for run, method in zip(runs, labels, strict=True):
        games = _games(run.job)
        for game in games:
            for series in _returns(run.job, run.rows, game if len(games) > 1 else None):
                if series.label == "training" or series.is_dashed:
                    curves[game][method, series.label].append(series)
    return [
        Chart(
            f"Return on {env}",
            "steps",
            [
                replace(
                    _averaged(seeds),
                    label=f"{method}, {label}" if seeds[0].is_dashed else method,
                    colour=COLOURS[methods.index(method) % len(COLOURS)],
                )
                for (method, label), seeds in of_env.items()
            ],
            notes=[
                "Solid curves are running means of the last 100 training episodes",
                *_notes([score for run in runs for score in run.job.scores], env),
            ],
            y_label="mean return",
        )
        for env, of_env in curves.items()
    ]


def _method_labels(runs: Sequence[Run]) -> list[str]:
    """Only seeds of one recipe are averaged. Where a method has several, a job's id tells."""
    first_jobs: dict[object, dict[object, str]] = defaultdict(dict)
    keys = [((run.spec.method, run.spec.env_id), _variant(run)) for run in runs]
    for run, (method, variant) in zip(runs, keys, strict=True):
        first_jobs[method].setdefault(variant, run.job.id)
    return [
        method[0] + (f" ({first_jobs[method][variant]})" if len(first_jobs[method]) > 1 else "")
        for method, variant in keys
    ]


def _variant(run: Run) -> object:
    """In a pipeline, each seed may have sources of its own, and the method tells the rest apart."""
    spec = run.spec
    suites = spec.evaluation and spec.evaluation.model_dump_json(exclude={"every", "video"})
    return spec.recipe, spec.env, suites, run.job.pipeline or tuple(spec.references())


def _games(job: JobStatus) -> list[str]:
    """Those that get plots of their own. One policy's returns on several have different scales."""
    if not (is_several_games(job.env) or suites_of_several_games(job.scores)):
        return [job.env]
    return list(dict.fromkeys([*listed_ids(job.env), *(score.env for score in job.scores)]))


def _notes(scores: Sequence[Score], game: str) -> list[str]:
    return notes_on(score for score in scores if score.env == game)


def _returns(job: JobStatus, rows: Sequence[Row], game: str | None = None) -> list[Series]:
    key = "mean_return" if game in (None, job.env) else f"mean_return/{game}"
    means = [(score, score.mean) for score in job.scores if game in (None, score.env)]
    return _curves(job, _column("training", rows, key), means)


def _normalised_returns(job: JobStatus, rows: Sequence[Row]) -> list[Series]:
    """Means over a suite's games, where each has a normalised score on that kind of level."""
    groups, games = defaultdict(list), defaultdict(set)
    for score in job.scores:
        games[score.suite].add(score.env)
        if score.normalised is not None:
            groups[score.steps, score.suite, score.split].append((score, score.normalised))
    means = [
        (each[0][0], float(np.mean([value for _, value in each])))
        for (_, suite, _), each in groups.items()
        if len(each) == len(games[suite])
    ]
    return _curves(job, _column("training", rows, NORMALISED_RETURN), means)


def _curves(job: JobStatus, training: Series, means: list[tuple[Score, float]]) -> list[Series]:
    found, points = [training], defaultdict(list)
    for score, mean in means if job.progress_unit == "steps" else ():
        if score.split != "all":
            points[score.suite, score.split == "held_out"].append((score.steps, mean))
    for (suite, held_out), each in points.items():
        label = f"{suite} ({'held out' if held_out else 'evaluated'})"
        xs, ys = zip(*each, strict=True)
        found.append(Series(label, xs, ys, has_marks=len(xs) <= 30, is_dashed=held_out))
    return [series for series in found if series.xs]


def _intervals(comparison: Comparison) -> Chart:
    series = []
    for place, method in enumerate(comparison.methods):
        if iqm := method.iqm:
            xs = [x for x in (iqm.low, iqm.value, iqm.high) if x is not None]
            series.append(Series(method.method, xs, [-place] * len(xs), has_marks=True))
    title = f"Interquartile mean, with {comparison.interval} 95% intervals"
    return Chart(title, "score", _coloured(series), False, comparison.notes)


def _column(label: str, rows: Sequence[Row], key: str) -> Series:
    present = [row for row in rows if key in row]
    return _thinned(label, [row["steps"] for row in present], [row[key] for row in present])


def _thinned(label: str, xs: Sequence[float], ys: Sequence[float]) -> Series:
    kept = np.linspace(0, len(xs) - 1, min(len(xs), MOST_POINTS)).round().astype(int).tolist()
    return Series(label, [xs[i] for i in kept], [ys[i] for i in kept], has_marks=len(xs) < 4)


def _averaged(seeds: Sequence[Series]) -> Series:
    """Over the steps that all of them cover."""
    if len(seeds) == 1:
        return seeds[0]
    start, end = max(s.xs[0] for s in seeds), min(s.xs[-1] for s in seeds)
    if start > end:
        return replace(seeds[0], xs=[], ys=[])
    xs = sorted({start, end, *(x for x in seeds[0].xs if start < x < end)})
    table = np.array([np.interp(xs, s.xs, s.ys) for s in seeds])
    band = table.min(axis=0).tolist(), table.max(axis=0).tolist()
    return replace(seeds[0], xs=xs, ys=table.mean(axis=0).tolist(), band=band)


def _coloured(series: Sequence[Series]) -> list[Series]:
    return [replace(s, colour=COLOURS[i % len(COLOURS)]) for i, s in enumerate(series)]
