"""What can be done with any job, whether a cluster serves it or it is only a folder."""

import html
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from levelfleet.client.downloading import Downloadable, download
from levelfleet.core.errors import explain_missing_libraries
from levelfleet.core.formats.results import Score
from levelfleet.core.layout import EPISODES_STEM, LEVELS_FOLDER, METRICS_NAME
from levelfleet.jobs.files import metrics_of, read_if_there
from levelfleet.jobs.status import JobStatus
from levelfleet.store.home import PathLike
from levelfleet.transport.status import job_status

if TYPE_CHECKING:
    from pandas import DataFrame


class JobHandle(Downloadable):
    def status(self) -> JobStatus:
        return job_status(self._message())

    def download(
        self, out: PathLike | None = None, *, level: int | None = None, checkpoints: bool = False
    ) -> list[Path]:
        """Copies the job's files, or one level's, into the folder `out`. The job may be running.

        If `out` ends in .safetensors, copies just the policy to that file.
        """
        return download(self, out or self.id, level, checkpoints)

    @explain_missing_libraries()
    def metrics(self) -> "DataFrame":
        """A row for each update. Experts have a `level` column, and a pipeline's jobs a `job`."""
        import pandas

        if children := self.status().jobs:
            return _joined((job, self.member(job.id).metrics()) for job in children)
        rows = metrics_of(self)
        for folder, *rest in (path.split("/") for path in self.files()):
            if folder == LEVELS_FOLDER and rest[1:] == [METRICS_NAME]:
                rows += [{"level": int(rest[0])} | row for row in metrics_of(self, int(rest[0]))]
        table = pandas.DataFrame(rows, columns=None if rows else ["steps"])
        return (
            table.sort_values(["level", "steps"], ignore_index=True) if "level" in table else table
        )

    @explain_missing_libraries()
    def results(self) -> "DataFrame":
        """A row for each expert, each episode that was played, or each method that was compared."""
        import pandas

        if (status := self.status()).jobs:
            return _joined((job, self.member(job.id).results()) for job in status.jobs)
        if status.comparison:
            return pandas.json_normalize([asdict(method) for method in status.comparison.methods])
        if episodes := read_if_there(self, f"{EPISODES_STEM}.parquet"):
            return pandas.read_parquet(BytesIO(episodes))
        return pandas.DataFrame(status.to_dict().get("experts"))

    @explain_missing_libraries()
    def scores(self) -> "DataFrame":
        """A row for each `Score`."""
        import pandas

        def table(job: JobStatus) -> "DataFrame":
            return pandas.DataFrame(
                map(asdict, job.scores), columns=[f.name for f in fields(Score)]
            )

        status = self.status()
        return _joined((job, table(job)) for job in status.jobs) if status.jobs else table(status)

    @explain_missing_libraries()
    def report(self, out: PathLike) -> Path:
        """Writes an .html page, the plots as .svg, .png or .pdf, or a .csv summary."""
        from levelfleet.web.report import write_report

        return write_report([self], out)

    @explain_missing_libraries()
    def video(
        self, out: PathLike, levels: Any = None, env: Mapping[str, Any] = {}, **options: Any
    ) -> Path:
        """Writes an .mp4 or a .gif. `env` holds changes to it; `options` are `write_video`'s."""
        from levelfleet.exporting.video import write_video
        from levelfleet.jobs.files import subject_of

        return write_video(subject_of(self).varied(env), out, levels, **options)

    @explain_missing_libraries()
    def export(self, out: PathLike, level: int | None = None, skill: int = 0) -> Path:
        """Writes .onnx, replays as .parquet, or an RLlib module in a folder."""
        from levelfleet.exporting.formats import export
        from levelfleet.jobs.files import subject_of

        return export(subject_of(self), out, level, skill)

    def _repr_html_(self) -> str:
        return card_of(self, self.status())


def card_of(job: JobHandle, status: JobStatus) -> str:
    """For a notebook. A client alone has nothing to draw a chart with."""
    try:
        from levelfleet.web.notebook import job_card
    except ModuleNotFoundError:
        return html.escape(f"{status.id} ({status.name}): {status.state}, {status.steps:,} steps")
    return job_card(status, metrics_of(job))


def _joined(tables: Iterable[tuple[JobStatus, "DataFrame"]]) -> "DataFrame":
    import pandas

    filled = [table.assign(job=job.id, name=job.name) for job, table in tables if len(table)]
    return pandas.concat(filled, ignore_index=True) if filled else pandas.DataFrame()
