"""`levelfleet jobs`."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from levelfleet.cli.options import AsJson, Games, Methods, Offline, Place, States, Tags
from levelfleet.cli.output import say, score, size, table, tell
from levelfleet.core.naming import minute
from levelfleet.store.home import Home

if TYPE_CHECKING:
    from levelfleet.transport.v1.jobs_pb2 import Job

_COLUMNS = (
    "ID", "STATE", "SUBMITTED", "ENDED", "ENV", "METHOD", "STEPS", "RETURN", "SOLVED", "JOBS",
    "DISK", "HOST", "TAGS", "NAME",
)  # fmt: skip
_ONLY_IF_USED = ("SOLVED", "JOBS", "HOST", "TAGS")


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports and rows all live to the end, yet collecting would take a quarter of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@_without_collecting()
def jobs(
    place: Place,
    state: States = None,
    tag: Tags = None,
    game: Games = None,
    method: Methods = None,
    unfold: Annotated[bool, Option("--unfold", help="A row for each job of a pipeline.")] = False,
    as_json: AsJson = False,
    offline: Offline = False,
) -> None:
    """List the jobs, oldest first, with a pipeline in one row. Needs no cluster."""
    from levelfleet.client.calls import calls_to
    from levelfleet.client.listing import JobFilter, every_job, members_of

    wanted, home = JobFilter(state, tag, game, method), Home(place.home)
    place = Place(place.home) if offline else place
    shown = wanted.apply(every := every_job(calls_to(*place)))
    if not place.has_cluster and (owner := home.foreign_owner()):
        silence = ", which has gone silent" if home.claims.is_silent(owner) else ""
        say(f"read from files, as this home is in use on {owner}{silence}")
    elif not every:
        say(f"there are no jobs in {place.address or home.path}")
    elif any(not job.finished_at for job in shown) and not (place.address or home.is_owned()):
        say("no cluster is running, so unfinished jobs wait; `levelfleet up` goes on with them")
    if as_json:
        return tell(_json(shown))
    folded, members = set() if unfold else {job.id for job in shown}, members_of(every)
    rows = [_row(job, members.get(job.id)) for job in shown if job.pipeline not in folded]
    used = [
        number
        for number, column in enumerate(_COLUMNS)
        if column not in _ONLY_IF_USED or any(row[number] for row in rows)
    ]
    tell(table([row[number] for number in used] for row in (_COLUMNS, *rows)))


def _json(jobs: Iterable["Job"]) -> str:
    from pydantic_core import to_json  # json's own is ten times slower when it indents

    from levelfleet.jobs.status import DETAILS
    from levelfleet.transport.status import job_status

    documents = [job_status(job).to_dict(DETAILS) for job in jobs]
    return to_json(documents, indent=2, ensure_ascii=True).decode()


def _row(job: "Job", members: Sequence["Job"] | None) -> tuple[Any, ...]:
    env, method, progress = job.env, job.method, None
    if members:
        games = {game for member in members for game in member.games}
        env = _one_or_count(games, "games")
        method = method or _one_or_count({member.method for member in members} - {""}, "methods")
        failed = sum(member.state == "failed" for member in members)
        progress = f"{job.tasks_done}/{job.tasks}" + (f", {failed} failed" if failed else "")
    return (
        job.id,
        job.state,
        minute(job.submitted_at) if job.submitted_at else None,
        minute(job.finished_at) if job.finished_at else None,
        env or None,
        method or None,
        f"{job.steps:,}",
        score(job.mean_return if job.HasField("mean_return") else None),
        f"{job.levels_solved}/{job.levels}" if job.levels else None,
        progress,
        size(job.disk_bytes),
        job.host or None,
        ",".join(job.tags) or None,
        job.name,
    )


def _one_or_count(values: set[str], plural: str) -> str:
    return f"{len(values)} {plural}" if len(values) > 1 else "".join(values)
