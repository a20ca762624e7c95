"""Charts as a figure for a paper."""

import math
import textwrap
import warnings
from collections.abc import Sequence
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


def write_figure(charts: Sequence[Chart], file: BinaryIO, extension: str) -> None:
    columns = len(charts) if len(charts) < 4 else math.ceil(math.sqrt(len(charts)))
    rows = math.ceil(len(charts) / columns)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(4.6 * columns, 3.2 * rows), layout="constrained")
        for place, chart in enumerate(charts, start=1):
            _draw(chart, figure.add_subplot(rows, columns, place))
        figure.savefig(file, format=extension, dpi=200)


def _draw(chart: Chart, axes: Any) -> None:
    lines = []
    for series in chart.series:
        style = ("o" if series.has_marks else "") + ("--" if series.is_dashed else "-")
        lines += axes.plot(series.xs, series.ys, style, color=series.colour, markersize=3.5)
        if series.band:
            axes.fill_between(series.xs, *series.band, color=series.colour, alpha=0.15, linewidth=0)
    axes.set(title=chart.title, xlabel=chart.x_label)
    if notes := "\n".join(textwrap.fill(f"{note}.", 75) for note in chart.notes):
        axes.annotate(notes, (0.5, -0.5), xycoords=axes.xaxis.label, ha="center", va="top", size=7)
    axes.xaxis.set_major_formatter(lambda value, _: short_number(round(value, 12)))
    axes.yaxis.set_visible(chart.has_y_axis)
    axes.grid(alpha=0.25)
    axes.legend(lines, [series.label[:60] for series in chart.series], frameon=False, fontsize=8)
