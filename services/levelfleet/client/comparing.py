"""Gathers the summaries of jobs, and compares them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from levelfleet.errors import BadInput
from levelfleet.evaluation.comparison import compare
from levelfleet.evaluation.results import Comparison, Summary
from levelfleet.job_files import JobFiles
from levelfleet.layout import SPEC_NAME, SUMMARY_NAME

_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError)


def compare_jobs(jobs: Iterable[tuple[str | None, JobFiles]], suite: str | None) -> Comparison:
    """Each job comes with the name of its method, or None for the one that it was trained under."""
    summaries = []
    for method, job in jobs:
        members = [job.member(member.id) for member in job.status().jobs] or [job]
        if not (found := [_final_summary(each) for each in members if _evaluates(each)]):
            raise BadInput(f"{job.id} has no scores; name a job that evaluates, or its folder")
        summaries += [replace(summary, method=method or summary.method) for summary in found]
    if not summaries:
        raise BadInput("there are no jobs to compare")
    return compare(summaries, suite)


def _evaluates(job: JobFiles) -> bool:
    """By its spec, so that a run that failed before its first score is not passed over."""
    try:
        spec = json.loads(job.read(SPEC_NAME))  # unresolved, as its plug-ins may not be here
        return spec["kind"] == "evaluate" or bool(spec.get("evaluation"))
    except _UNREADABLE:
        raise BadInput(f"cannot read the {SPEC_NAME} of job {job.id}") from None


def _final_summary(job: JobFiles) -> Summary:
    with suppress(*_UNREADABLE):
        if (summary := Summary.loads(job.read(SUMMARY_NAME))).final:
            return summary
    raise BadInput(
        f"job {job.id} has no final scores; wait for it, resume it, or name only the others"
    )
