"""Gathers the summaries of jobs, from a cluster or from their folders, and compares them."""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from levelfleet.errors import BadInput
from levelfleet.evaluation.comparison import compare
from levelfleet.evaluation.results import Comparison, Summary
from levelfleet.plans import SUMMARY_NAME

if TYPE_CHECKING:
    from levelfleet.client.client import Client

_Read = Callable[[str], bytes]
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


def compare_jobs(
    jobs: Iterable[tuple[str | None, str]], suite: str | None, connect: Callable[[], "Client"]
) -> Comparison:
    """Each job comes with the name of its method, or None for the one that it was trained under."""
    client, summaries = cache(connect), []
    for method, job in jobs:
        is_id = re.fullmatch(r"j[0-9a-f]{10}", job)
        readers = _on_cluster(client(), job) if is_id else _in_folder(job)
        found = [_final_summary(name, read) for name, read in readers if _evaluates(name, read)]
        if not found:
            raise BadInput(f"{job[:200]} has no scores; name a job that evaluates, or its folder")
        summaries += [replace(summary, method=method or summary.method) for summary in found]
    if not summaries:
        raise BadInput("there are no jobs to compare")
    return compare(summaries, suite)


def _on_cluster(client: "Client", job_id: str) -> list[tuple[str, _Read]]:
    status = client.job(job_id).status()
    return [(f"job {job.id}", client.job(job.id).read) for job in status.jobs or [status]]


def _in_folder(path: str) -> list[tuple[str, _Read]]:
    """A job's, or those of a downloaded pipeline's jobs."""
    folder = Path(os.path.expanduser(path))  # noqa: PTH111 (it never raises)
    folders = [spec.parent for spec in sorted(folder.glob("j*/spec.json"))] or [folder]
    return [(str(each), lambda name, each=each: (each / name).read_bytes()) for each in folders]  # type: ignore[misc]


def _evaluates(name: str, read: _Read) -> bool:
    """By its spec, so that a run that failed before its first score is not passed over."""
    try:
        spec = json.loads(read("spec.json"))
        return spec["kind"] == "evaluate" or bool(spec.get("evaluation"))
    except _UNREADABLE:
        raise BadInput(f"{name[:200]} is neither a job's id nor a job's folder") from None


def _final_summary(name: str, read: _Read) -> Summary:
    with suppress(*_UNREADABLE):
        if (summary := Summary.loads(read(SUMMARY_NAME))).final:
            return summary
    raise BadInput(f"{name} has no final scores; wait for it, resume it, or name only the others")
