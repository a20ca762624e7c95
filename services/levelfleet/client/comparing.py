"""Gathers the summaries of jobs, from a cluster or from their folders, and compares them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from levelfleet.errors import BadInput
from levelfleet.evaluation.comparison import compare
from levelfleet.evaluation.results import Comparison, Summary
from levelfleet.plans import SUMMARY_NAME
from levelfleet.spec.references import read_reference

if TYPE_CHECKING:
    from levelfleet.client.client import Client


def compare_jobs(
    jobs: Iterable[tuple[str | None, str]], suite: str | None, connect: Callable[[], "Client"]
) -> Comparison:
    """Each job comes with the name of its method, or None for the one that it was trained under."""
    client, summaries = cache(connect), []
    for method, job in jobs:
        found = _from_cluster(client(), job) if read_reference("", job) else _from_folder(job)
        if not found:
            raise BadInput(f"{job[:200]} has no scores; name a job that evaluates, or its folder")
        summaries += [replace(summary, method=method or summary.method) for summary in found]
    if not summaries:
        raise BadInput("there are no jobs to compare")
    return compare(summaries, suite)


def _from_cluster(client: "Client", job_id: str) -> list[Summary]:
    status = client.job(job_id).status()
    scored = [job for job in status.jobs or [status] if job.kind == "evaluate" or job.scores]
    scored = [job for job in scored if job.kind != "replays"]
    if late := next((job for job in scored if job.state != "succeeded"), None):
        raise BadInput(f"job {late.id} is {late.state}, so its scores are not final")
    return [Summary.loads(client.job(job.id).read(SUMMARY_NAME)) for job in scored]


def _from_folder(folder: str) -> list[Summary]:
    try:
        return [Summary.loads(Path(folder, SUMMARY_NAME).expanduser().read_bytes())]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError):
        return []
