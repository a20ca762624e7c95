"""How users name a job: by its id, by the start of its id, or by its whole name."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from levelfleet.core.errors import BadInput, UnknownJob
from levelfleet.core.layout import JOB_ID

# A shorter start would too easily fit a job that was not meant.
_LEAST_PREFIX = 4
_MOST_SHOWN = 10


class Named(NamedTuple):
    id: str
    name: str
    state: str
    submitted_at: float


def is_id(text: str) -> bool:
    return bool(re.fullmatch(JOB_ID, text))


def printable(text: str) -> str:
    """An argument that is not UTF-8 holds surrogates, which gRPC and SQLite refuse."""
    return text.encode(errors="replace").decode()


def unknown_job(text: str) -> UnknownJob:
    return UnknownJob(f"there is no job {text[:60]!r}; `levelfleet jobs` lists them")


def pick_job(text: str, jobs: Iterable[Named]) -> str:
    """The id of the one job that `text` can mean. A whole id is never taken for a name."""
    fitting = [
        job
        for job in jobs
        if (text and job.id.startswith(text)) or (job.name == text and not is_id(text))
    ]
    if not fitting:
        raise unknown_job(text)
    if len(fitting) > 1:
        raise BadInput(f"{text[:60]!r} fits {len(fitting):,} jobs; give an id:{_listed(fitting)}")
    if len(text) < _LEAST_PREFIX and fitting[0].name != text:
        raise BadInput(f"give at least {_LEAST_PREFIX} characters of an id:{_listed(fitting)}")
    return fitting[0].id


def _listed(jobs: list[Named]) -> str:
    newest = sorted(jobs, key=lambda job: -job.submitted_at)[:_MOST_SHOWN]
    lines = [f"{j.id}  {j.state:9}  {minute(j.submitted_at)}  {j.name[:60]}" for j in newest]
    lines += [f"and {len(jobs) - len(newest):,} older ones"] * (len(jobs) > len(newest))
    return "".join(f"\n  {line}" for line in lines)


def minute(unix_time: float) -> str:
    """In local time."""
    return datetime.fromtimestamp(unix_time).isoformat(" ", "minutes")
