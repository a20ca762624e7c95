"""Charts as a figure for a paper."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

import matplotlib
from matplotlib.figure import Figure

from levelfleet.web.charts import Chart
from levelfleet.web.plot import short_number

_STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a name is a dollar sign
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_COLUMN_INCHES = 3.3
"""Of a two-column page."""


@contextmanager
def _figure(width: float, height: float, file: BinaryIO, extension: str) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        figure.savefig(file, format=extension, dpi=200)


def write_panels(charts: Sequence[Chart], file: BinaryIO, extension: str) -> None:
    """At their size in print, under one legend. Titles and notes are left to the caption."""
    labels: dict[str, Any] = {series.label: None for chart in charts for series in chart.series}
    wrapped = [textwrap.wrap(label, 40 * len(charts)) or [""] for label in labels]
    longest = max(len(line) for lines in wrapped for line in lines)
    columns = min(max(48 * len(charts) // (longest + 7), 1), len(labels))
    height = 2.1 + 0.18 * math.ceil(sum(map(len, wrapped)) / columns)
    with _figure(_COLUMN_INCHES * len(charts), height, file, extension) as figure:
        for place, chart in enumerate(charts, start=1):
            axes = figure.add_subplot(1, len(charts), place)
            lines = _draw(replace(chart, title="", notes=()), axes)
            labels |= zip((series.label for series in chart.series), lines, strict=True)
        names = list(map("\n".join, wrapped))
        options = {"loc": "outside upper center", "ncols": columns, "columnspacing": 1.2}
        figure.legend(labels.values(), names, frameon=False, fontsize=8, **options)


def write_figure(charts: Sequence[Chart], file: BinaryIO, extension: str) -> None:
    columns = len(charts) if len(charts) < 4 else math.ceil(math.sqrt(len(charts)))
    rows = math.ceil(len(charts) / columns)
    with _figure(4.6 * columns, 3.2 * rows, file, extension) as figure:
        for place, chart in enumerate(charts, start=1):
            lines = _draw(chart, axes := figure.add_subplot(rows, columns, place))
            names = [series.label[:60] for series in chart.series]
            axes.legend(lines, names, frameon=False, fontsize=8)


def _draw(chart: Chart, axes: Any) -> list[Any]:
    lines = []
    for series in chart.series:
        style = ("o" if series.has_marks else "") + ("--" if series.is_dashed else "-")
        lines += axes.plot(series.xs, series.ys, style, color=series.colour, markersize=3.5)
        if series.band:
            axes.fill_between(series.xs, *series.band, color=series.colour, alpha=0.15, linewidth=0)
    axes.set(title=chart.title, xlabel=chart.x_label, ylabel=chart.y_label)
    if notes := "\n".join(textwrap.fill(f"{note}.", 75) for note in chart.notes):
        axes.annotate(notes, (0.5, -0.5), xycoords=axes.xaxis.label, ha="center", va="top", size=7)
    axes.xaxis.set_major_formatter(lambda value, _: short_number(round(value, 12)))
    axes.yaxis.set_visible(chart.has_y_axis)
    axes.grid(alpha=0.25)
    return lines
