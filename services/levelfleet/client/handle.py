"""What can be done with any job, whether a cluster serves it or it is only a folder."""

import html
import math
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import levelfleet
from levelfleet.client.downloading import Downloadable
from levelfleet.client.housekeeping import Housekept
from levelfleet.core.errors import explain_missing_libraries
from levelfleet.jobs.files import metrics_of, subject_of
from levelfleet.jobs.status import JobStatus
from levelfleet.store.home import PathLike
from levelfleet.transport.status import job_status

if TYPE_CHECKING:
    from pandas import DataFrame


class JobHandle(Downloadable, Housekept):
    def status(self) -> JobStatus:
        return job_status(self._message())

    @explain_missing_libraries()
    def metrics(self) -> "DataFrame":
        """A row for each update. Experts have a `level` column, and a pipeline's jobs a `job`."""
        from levelfleet.client import frames

        return frames.of_members(frames.metrics, self)

    @explain_missing_libraries()
    def results(self) -> "DataFrame":
        """A row for each expert, each episode that was played, or each method that was compared."""
        from levelfleet.client import frames

        return frames.of_members(frames.results, self)

    @explain_missing_libraries()
    def scores(self) -> "DataFrame":
        """A row for each `Score`."""
        from levelfleet.client import frames

        return frames.of_members(frames.scores, self)

    @explain_missing_libraries()
    def trials(self) -> "DataFrame":
        """A row for each trial of a tune job, or of those in a pipeline."""
        from levelfleet.client import frames

        return frames.trials(self)

    @explain_missing_libraries()
    def report(self, out: PathLike) -> Path:
        """Writes an .html page, the plots as .svg, .png or .pdf, or a .csv summary."""
        return levelfleet.write_report([self], out)

    @explain_missing_libraries()
    def video(
        self,
        out: PathLike,
        levels: Any = None,
        env: Mapping[str, Any] = {},
        *,
        trust_code: bool = False,
        **options: Any,
    ) -> Path:
        """Writes an .mp4 or a .gif. `env` holds changes to it; `options` are `write_video`'s."""
        from levelfleet.exporting.video import write_video

        with (subject := subject_of(self)).running(self.is_trusted or trust_code):
            return write_video(subject.varied(env), out, levels, **options)

    @explain_missing_libraries()
    def export(
        self,
        out: PathLike | None = None,
        level: int | None = None,
        skill: int = 0,
        *,
        minari: str | None = None,
        trust_code: bool = False,
    ) -> Path:
        """Writes .onnx, an RLlib module in a folder, or replays as .parquet or for Minari."""
        from levelfleet.exporting.formats import export

        with (subject := subject_of(self)).running(self.is_trusted or trust_code):
            return export(subject, out, level, skill, minari)

    def _repr_html_(self) -> str:
        return self._card(self.status())

    def _card(self, job: JobStatus) -> str:
        try:
            from levelfleet.web.charts import job_charts
            from levelfleet.web.rendering import render
        except ModuleNotFoundError:  # a client alone has nothing to draw a chart with
            return html.escape(f"{job.id} ({job.name}): {job.state}, {job.steps:,} steps")
        return render("notebook.html", job=job, charts=job_charts(job, metrics_of(self))[:1])

    def _notebook_progress(self) -> Callable[[JobStatus], None]:
        """Outside a notebook, what it returns does nothing."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell is None or "text/html" not in shell.display_formatter.active_types:
            return lambda status: None

        from IPython.display import HTML, DisplayHandle

        cell, due = DisplayHandle(), -math.inf

        def show(status: JobStatus) -> None:
            nonlocal due
            if (began := time.monotonic()) >= due or status.done:
                (cell.display if due == -math.inf else cell.update)(HTML(self._card(status)))
                due = began + max(1.0, 100 * (time.monotonic() - began))

        return show
