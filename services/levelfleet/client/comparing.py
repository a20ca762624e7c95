"""Gathers the runs of jobs, and compares them."""

import json
from collections.abc import Iterable
from functools import partial

from levelfleet.core.errors import BadInput
from levelfleet.core.layout import SPEC_NAME, SUMMARY_NAME
from levelfleet.exporting.results import Comparison
from levelfleet.jobs.compare.comparison import compare
from levelfleet.jobs.compare.runs import UNREADABLE, read_run
from levelfleet.jobs.files import JobFiles, read_if_there
from levelfleet.spec.base import job_kind
from levelfleet.spec.registry import names


def compare_jobs(
    jobs: Iterable[tuple[str | None, JobFiles]], suite: str | None, interval: str
) -> Comparison:
    """Each job comes with the name of its method, or None for the one that it was trained under."""
    runs = []
    for method, job in jobs:
        children = [job.member(child.id) for child in job.status().jobs] or [job]
        if not (scored := list(filter(_evaluates, children))):
            raise BadInput(f"{job.id} has no scores; name a job that evaluates, or its folder")
        runs += [read_run(each.id, partial(read_if_there, each), suite, method) for each in scored]
    if not runs:
        raise BadInput("there are no jobs to compare")
    return compare(runs, interval)


def _evaluates(job: JobFiles) -> bool:
    """By its spec, so that a run that failed before its first score is not passed over."""
    try:
        spec = json.loads(job.read(SPEC_NAME))  # unresolved, as its plug-ins may not be here
        if spec["kind"] not in names("job_kinds", spec["kind"]):
            return SUMMARY_NAME in job.files()
        return job_kind(spec["kind"]).model_construct(**spec).has_scores
    except UNREADABLE:
        raise BadInput(f"cannot read the {SPEC_NAME} of job {job.id}") from None
