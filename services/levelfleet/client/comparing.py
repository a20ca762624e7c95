"""Gathers the runs of jobs, and compares them."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from levelfleet.core.errors import BadInput
from levelfleet.core.layout import SPEC_NAME, SUMMARY_NAME
from levelfleet.exporting.results import INTERVALS, Comparison
from levelfleet.jobs.compare.comparison import compare
from levelfleet.jobs.compare.runs import UNREADABLE, read_runs
from levelfleet.jobs.files import JobFiles, read_if_there, spec_of
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.base import job_kind
from levelfleet.spec.registry import names

AnyJob = JobFiles | JobStatus | str | os.PathLike[str]
Jobs = AnyJob | Sequence[AnyJob] | Mapping[str, AnyJob | Sequence[AnyJob]]
"""A mapping names their methods."""


def by_method(jobs: Jobs, find: Callable[[Any], JobFiles]) -> list[tuple[str | None, JobFiles]]:
    """`find` opens an id or a folder."""
    groups: Mapping[Any, Any] = jobs if isinstance(jobs, Mapping) else {None: jobs}
    return [
        (method, job if isinstance(job, JobFiles) else find(getattr(job, "id", job)))
        for method, group in groups.items()
        for job in ([group] if isinstance(group, str) or not isinstance(group, Iterable) else group)
    ]


def compare_jobs(
    jobs: Iterable[tuple[str | None, JobFiles]], suite: str | None, interval: str | None
) -> Comparison:
    """Each job comes with the name of its method, or None for the one that it was trained under."""
    runs, jobs = [], list(jobs)
    for method, job in jobs:
        status = job.status()
        members, its_suite = [child.id for child in status.jobs], suite
        if status.trials:
            advice = f"compare jobs that have tuned_by: {job.id}"
            raise BadInput(f"{job.id} is a search, whose trials take no test; {advice}")
        if status.kind == "compare":
            spec: Any = spec_of(job)
            is_as_it_ran = suite in (None, spec.suite) and interval in (None, spec.interval)
            if status.comparison and is_as_it_ran and len(jobs) == 1 and not method:
                return status.comparison  # its runs may be gone
            members, its_suite = spec.evaluations, suite or spec.suite
            interval = interval or spec.interval
        if not (scored := list(filter(_evaluates, list(map(job.member, members)) or [job]))):
            raise BadInput(f"{job.id} has no scores; name a job that evaluates, or its folder")
        for each in scored:
            runs += read_runs(each.id, partial(read_if_there, each), its_suite, method)
    if not runs:
        raise BadInput("there are no jobs to compare")
    return compare(runs, INTERVALS[0] if interval is None else interval)


def _evaluates(job: JobFiles) -> bool:
    """By its spec, so that a run that failed before its first score is not passed over."""
    try:
        spec = json.loads(job.read(SPEC_NAME))  # unresolved, as its plug-ins may not be here
        if spec["kind"] not in names("job_kinds", spec["kind"]):
            return SUMMARY_NAME in job.files()
        return job_kind(spec["kind"]).model_construct(**spec).has_scores
    except UNREADABLE:
        raise BadInput(f"cannot read the {SPEC_NAME} of job {job.id}") from None
