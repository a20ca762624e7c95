"""Adds published returns to the plots of jobs that follow their protocol."""

from collections.abc import Sequence
from dataclasses import replace

from levelfleet.spec.base import JobSpec
from levelfleet.spec.envs import Published
from levelfleet.spec.training import TrainingSpec
from levelfleet.web.charts import Chart, Series
from levelfleet.web.plot import short_number

_GREY = "#999999"


def beside_published(charts: Sequence[Chart], specs: Sequence[JobSpec]) -> list[Chart]:
    """A game's plot of returns gets them if all of these jobs that train on it follow it."""
    trained = [spec for spec in specs if isinstance(spec, TrainingSpec)]
    by_title: dict[str, Published] = {}
    for game in {game for spec in trained for game in spec.game_ids}:
        found = [_published(spec) for spec in trained if game in spec.game_ids]
        if found[0] and all(found):
            by_title |= dict.fromkeys(("Return", f"Return on {game}"), found[0])
    return [_beside(c, by_title[c.title]) if c.title in by_title else c for c in charts]


def _published(spec: TrainingSpec) -> Published | None:
    return spec.env.published if spec.kind == "train" and not spec.phases else None


def _beside(chart: Chart, theirs: Published) -> Chart:
    xs = [x for series in chart.series for x in series.xs]
    ends, label = (min(xs, default=0), max(xs, default=0)), theirs.label
    final = f"{label} after {short_number(theirs.steps)}"
    added = [
        Series(final, ends, [theirs.train] * 2, _GREY),
        Series(f"{final}, held out", ends, [theirs.held_out] * 2, _GREY, is_dashed=True),
    ]
    if early := [point for point in theirs.early if point[0] <= ends[1]]:
        steps, lows, highs = zip(*early, strict=True)
        middles = [(low + high) / 2 for low, high in zip(lows, highs, strict=True)]
        added.append(Series(label, steps, middles, _GREY, has_marks=True, band=(lows, highs)))
    return replace(chart, series=[*chart.series, *added], notes=[*chart.notes, theirs.source])
