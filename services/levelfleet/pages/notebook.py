"""A job in a notebook."""

from collections.abc import Sequence

from levelfleet.pages.charts import job_charts
from levelfleet.pages.rendering import render
from levelfleet.status import JobStatus
from levelfleet.tracking.metrics import Row


def job_card(job: JobStatus, rows: Sequence[Row]) -> str:
    return render("notebook.html", job=job, charts=job_charts(job, rows)[:1])
