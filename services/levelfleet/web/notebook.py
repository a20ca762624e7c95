"""A job in a notebook."""

from collections.abc import Sequence

from levelfleet.core.formats.metrics import Row
from levelfleet.jobs.status import JobStatus
from levelfleet.web.charts import job_charts
from levelfleet.web.rendering import render


def job_card(job: JobStatus, rows: Sequence[Row]) -> str:
    return render("notebook.html", job=job, charts=job_charts(job, rows)[:1])
