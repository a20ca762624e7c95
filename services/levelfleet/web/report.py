"""Reports on jobs, as a page, a figure or a table."""

import base64
import io
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from levelfleet.core.errors import BadInput
from levelfleet.core.files import output_path, output_writer
from levelfleet.core.formats.metrics import Row
from levelfleet.core.layout import EPISODES_NAME
from levelfleet.exporting.escaping import csv_text
from levelfleet.exporting.results import Cell
from levelfleet.jobs.evaluate.spec import PlaySpec
from levelfleet.jobs.files import JobFiles, method_and_seed, metrics_of, read_if_there, spec_of
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.base import JobSpec
from levelfleet.spec.code import without_probes
from levelfleet.spec.training import TrainingSpec
from levelfleet.web.charts import Chart, Run, diagnostic_charts, job_charts, method_charts
from levelfleet.web.level_grid import grid_of, tiles_of
from levelfleet.web.published import beside_published
from levelfleet.web.rendering import render

_FORMATS = (".html", ".svg", ".png", ".pdf", ".csv")
_MOST_PICTURES = 2000
_MOST_PANELS = 36
_JOB_COLUMNS = ("id", "name", "kind", "env", "state", "steps", "mean_return", "levels_solved")
_SCORE_COLUMNS = ("suite", "split", "episodes", "mean", "deviation", "normalised", "gap", "note")
_COMPARISON_COLUMNS = ("seeds", "statistic", "value", "low", "high")


class _Entry(NamedTuple):
    files: JobFiles
    job: JobStatus
    spec: JobSpec
    rows: list[Row]


def write_report(jobs: Sequence[JobFiles], out: str | os.PathLike[str]) -> Path:
    """The extension of `out` picks the format."""
    path = output_path(out, _FORMATS)
    entries = list({entry.job.id: entry for job in jobs for entry in _entries(job)}.values())
    with output_writer(path) as file:
        if (extension := path.suffix.lower()) == ".html":
            file.write(_page(entries).encode())
        elif extension == ".csv":
            file.write(_table(entries).encode())
        else:
            from levelfleet.web.figures import write_figure

            write_figure(_main_charts(entries), file, extension[1:])
    return path


def _entries(files: JobFiles) -> Iterator[_Entry]:
    yield _Entry(files, job := files.status(), spec_of(files), metrics_of(files))
    for child in () if job.trials else job.jobs:  # its table stands for those
        yield from _entries(files.member(child.id))


def _method_charts(entries: Sequence[_Entry]) -> list[Chart]:
    runs = [
        Run(e.job, e.rows, e.spec) for e in entries if isinstance(e.spec, TrainingSpec) and e.rows
    ]
    charts = method_charts(runs) if len(runs) > 1 else []
    return beside_published(charts, [run.spec for run in runs])


def _job_charts(entry: _Entry) -> list[Chart]:
    return beside_published(job_charts(entry.job, entry.rows), [entry.spec])


def _main_charts(entries: Sequence[_Entry]) -> list[Chart]:
    charts = _method_charts(entries)
    is_study = bool(charts) or any(entry.job.comparison for entry in entries)
    shown = {entry.job.id for entry in entries}
    for entry in [entry for entry in entries if not (charts and entry.rows)]:
        if is_study and entry.job.pipeline in shown and not entry.job.comparison:
            continue  # a study's steps on the way would crowd out its results
        own = _job_charts(entry)
        name = f": {entry.job.name[:40]}" if len(entries) > 1 else ""
        charts += [replace(chart, title=chart.title + name) for chart in own]
    charts = charts or [chart for entry in entries for chart in diagnostic_charts(entry.rows)]
    if not 0 < len(charts) <= _MOST_PANELS:
        too_many = f"that makes {len(charts)} plots, and a figure holds {_MOST_PANELS}"
        raise BadInput(too_many if charts else "there is nothing to plot yet")
    return charts


def _page(entries: Sequence[_Entry]) -> str:
    from levelfleet.exporting.pictures import first_frame

    sections, drawn = [], count(1)

    def picture(spec: JobSpec, level: int) -> str | None:
        assert isinstance(spec, TrainingSpec | PlaySpec)
        if next(drawn) > _MOST_PICTURES or not (png := first_frame(spec.env, level)):
            return None
        return f"data:image/png;base64,{base64.b64encode(png).decode()}"

    for entry in entries:
        grid = grid_of(tiles_of(entry.job, entry.spec, _episodes(entry.files)))
        fields = without_probes(entry.spec.to_dict())
        sections.append({
            "job": entry.job,
            "charts": _job_charts(entry) + diagnostic_charts(entry.rows),
            "grid": grid,
            "pictures": {tile.level: picture(entry.spec, tile.level) for tile in grid.tiles},
            "spec": yaml.safe_dump(fields, sort_keys=False, allow_unicode=True),
        })  # fmt: skip
    return render("report.html", sections=sections, charts=_method_charts(entries), now=time.time())


def _episodes(files: JobFiles) -> list[dict[str, Any]]:
    import pyarrow.parquet

    table = read_if_there(files, EPISODES_NAME)
    try:
        return pyarrow.parquet.read_table(io.BytesIO(table)).to_pylist() if table else []
    except (ValueError, OSError) as error:
        raise BadInput(f"cannot read the episodes of job {files.id}: {error}") from None


def _table(entries: Sequence[_Entry]) -> str:
    columns = (*_JOB_COLUMNS, *_SCORE_COLUMNS, "method", "seed", *_COMPARISON_COLUMNS)
    rows = [
        {name: getattr(entry.job, name) for name in _JOB_COLUMNS}
        | dict(zip(("method", "seed"), method_and_seed(entry.files), strict=True))
        | own
        for entry in entries
        for own in _score_rows(entry.job) or _comparison_rows(entry.job) or [{}]
    ]
    return csv_text([columns, *(map(row.get, columns) for row in rows)])


def _score_rows(job: JobStatus) -> list[dict[str, Any]]:
    newest = (score for score in job.scores if score.steps == job.scores[-1].steps)
    return [
        {name: getattr(score, name) for name in _SCORE_COLUMNS}
        | {"env": score.env, "mean_return": job.game_returns.get(score.env, job.mean_return)}
        for score in newest
    ]


def _comparison_rows(job: JobStatus) -> list[dict[str, Any]]:
    if not (comparison := job.comparison):
        return []
    chances = (
        Cell(m.method, comparison.split, None, f"improves_on {other}", estimate)
        for m in comparison.methods
        for other, estimate in m.improves_on.items()
    )
    seeds = {m.method: m.seeds for m in comparison.methods}
    rows = []
    for method, split, game, statistic, estimate in (*comparison.cells(), *chances):
        values = seeds[method], statistic, *astuple(estimate)
        note = "; ".join(comparison.notes) if split != "train" else None
        own = dict(zip(_COMPARISON_COLUMNS, values, strict=True))
        rows.append(own | {"method": method, "env": game, "split": split, "note": note})
    return rows
