"""A comparison as files for a paper."""

import os
from collections.abc import Iterable
from pathlib import Path

from levelfleet.core.errors import BadInput, explain_missing_libraries
from levelfleet.core.files import output_path, output_writer
from levelfleet.exporting import tables
from levelfleet.exporting.results import Comparison
from levelfleet.spec.values import suggest

_TABLES = {".tex": tables.latex, ".md": tables.markdown, ".csv": tables.csv}
_FORMATS = (*_TABLES, ".pdf", ".svg", ".png")
_FIGURES = ("iqm", "profiles")


def check_outputs(outs: Iterable[str | os.PathLike[str]], figure: str | None) -> list[Path]:
    if figure is not None and figure not in _FIGURES:
        raise BadInput(f"there is no figure {figure[:60]!r}; {suggest(figure, _FIGURES)}")
    return [output_path(out, _FORMATS) for out in outs]


@explain_missing_libraries()
def write_comparison(
    comparison: Comparison, out: str | os.PathLike[str], figure: str | None = None
) -> Path:
    """A table as .tex, .md or .csv, or figures as .pdf, .svg or .png: `iqm`, `profiles` or both."""
    (path,) = check_outputs([out], figure)
    with output_writer(path) as file:
        if (extension := path.suffix.lower()) in _TABLES:
            file.write(_TABLES[extension](comparison).encode(errors="replace"))
            return path
        from levelfleet.web.charts import comparison_charts
        from levelfleet.web.figures import write_panels

        charts = comparison_charts(comparison)
        if not (wanted := [chart for name, chart in charts.items() if figure in (None, name)]):
            raise BadInput(f"cannot draw {path.name}: {_why_not(comparison, bool(charts))}")
        write_panels(wanted, file, extension[1:])
    return path


def _why_not(comparison: Comparison, has_profiles: bool) -> str:
    if has_profiles:
        return "no method was scored at several steps; set evaluation.every in the train jobs"
    if not comparison.splits:
        return "this comparison was stored without curves; name the jobs that it compared"
    return "these games have no aggregate; compare them one at a time"
