"""Commands that keep a home in order. None needs a cluster."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, confirm

from levelfleet.cli.options import (
    AsJson,
    Games,
    JobId,
    JobIds,
    Methods,
    Place,
    States,
    Tags,
    complete_job_id,
)
from levelfleet.cli.output import print_json, print_result, say, size, table, tell
from levelfleet.core.errors import BadInput
from levelfleet.core.layout import KEEP_CHOICES

if TYPE_CHECKING:
    from levelfleet import Pruned

_MOST_STEPS = 4


def rename(
    place: Place,
    job_id: JobId,
    name: Annotated[str, Argument(metavar="NAME", help="Its new name.")],
    as_json: AsJson = False,
) -> None:
    """Give a job another name."""
    from levelfleet.client.offline import find_job

    job = find_job(job_id, *place).rename(name)
    print_result(job.to_dict(), f"job {job.id} is now called {job.name}", as_json)


def tag(
    place: Place,
    job_id: JobId,
    tags: Annotated[list[str] | None, Argument(metavar="[TAG]...", help="Tags to add.")] = None,
    remove: Annotated[list[str] | None, Option(metavar="TAG", help="Takes this one off.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add tags to a job or take them off, and print those that it has."""
    from levelfleet.client.offline import find_job

    found = find_job(job_id, *place)
    job = found.tag(*tags or (), remove=remove or ()) if tags or remove else found.status()
    print_result(job.to_dict(), f"job {job.id}: {', '.join(job.tags) or 'no tags'}", as_json)


def delete(place: Place, job_ids: JobIds, as_json: AsJson = False) -> None:
    """Remove jobs that have ended, and all their files, for good. If one must stay, all do."""
    from levelfleet.client.calls import calls_to
    from levelfleet.client.housekeeping import find_ids
    from levelfleet.transport.v1.jobs_pb2 import DeleteRequest

    ids = find_ids(call := calls_to(*place), job_ids)
    call("Delete", DeleteRequest(job_ids=ids))
    say("\n".join(f"deleted job {job_id}" for job_id in ids))
    if as_json:
        print_json({"deleted": ids})


def prune(
    place: Place,
    job_ids: Annotated[
        list[str] | None,
        Argument(
            metavar="[ID]...",
            help="By default, every job that has succeeded and fits the filters.",
            autocompletion=complete_job_id,
        ),
    ] = None,
    keep: Annotated[
        str, Option(help="Those of milestones; last, which keeps the newest too; or none.")
    ] = KEEP_CHOICES[0],
    state: States = None,
    tag: Tags = None,
    game: Games = None,
    method: Methods = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Removes them without asking.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only shows what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Free the checkpoints of jobs that have ended. It first shows what is lost, and asks."""
    from levelfleet.client import housekeeping
    from levelfleet.client.calls import calls_to
    from levelfleet.client.listing import JobFilter, every_job

    if job_ids and (state or tag or game or method):
        raise BadInput("give either jobs or filters")
    call = calls_to(*place)
    if job_ids:
        ids = housekeeping.find_ids(call, job_ids)
    else:
        every = every_job(call)
        found = JobFilter(state or "succeeded", tag, game, method).apply(every)
        pipelines = {job.pipeline for job in every}  # their jobs must fit the filters themselves
        ids = [job.id for job in found if job.finished_at and job.id not in pipelines]
    plan = housekeeping.prune(call, ids, keep, remove=False) if ids else []
    (say if as_json else tell)(_describe(plan))
    if ids := [job.id for job in plan if not job.skipped]:
        may_ask = sys.stdin is not None and sys.stdin.isatty()
        if not dry_run and (yes or (may_ask and confirm("Remove them for good?", err=True))):
            skipped = [job for job in plan if job.skipped]
            plan = housekeeping.prune(call, ids, keep, remove=True) + skipped
            say(f"freed {size(sum(job.freed_bytes for job in plan))}")
        else:
            say("nothing was removed; --yes removes them")
    if as_json:
        print_json(list(map(asdict, plan)))


def _describe(plan: Sequence["Pruned"]) -> str:
    lines = [f"job {job.id} is left alone: {job.skipped}" for job in plan if job.skipped]
    if not (jobs := [job for job in plan if not job.skipped]):
        return "\n".join([*lines, "there are no checkpoints to remove"])
    header = ("ID", "STATE", "CHECKPOINTS", "FREES", "CAN NO LONGER", "CAN STILL", "NAME")
    rows = [
        (j.id, j.state, j.checkpoints, size(j.freed_bytes), *_consequences(j), j.name) for j in jobs
    ]
    lines.append(
        f"this frees {size(sum(job.freed_bytes for job in jobs))}, and "
        f"{sum(job.ends_resuming for job in jobs):,} of these jobs can then no longer be resumed; "
        "policies, metrics and scores stay"
    )
    return "\n".join([table([header, *rows]), *lines])


def _consequences(job: "Pruned") -> tuple[str | None, str | None]:
    def abilities(resumes: bool, steps: list[int]) -> str | None:
        listed = ", ".join(
            ["..."] * (len(steps) > _MOST_STEPS) + list(map(str, steps[-_MOST_STEPS:]))
        )
        return "; ".join(["resume"] * resumes + [f"fork at {listed}"] * bool(steps)) or None

    lost = job.ends_resuming
    return abilities(lost, job.lost_steps), abilities(job.can_resume, job.kept_steps)
