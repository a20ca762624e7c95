"""Frees the checkpoints of jobs that have ended. Policies, metrics and scores always stay."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

from levelfleet.coordinator.views import keep_summaries
from levelfleet.core.errors import BadInput
from levelfleet.core.layout import KEEP_CHOICES
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import blame, choose
from levelfleet.store.jobs import Store, StoredJob
from levelfleet.transport.v1 import jobs_pb2

_Links = dict[int, int]
"""By inode, how many names a file has left. Its space is free once none is."""


def prune_jobs(store: Store, request: jobs_pb2.PruneRequest) -> Iterator[jobs_pb2.Pruned]:
    """Without `remove`, it only tells. Other work can be done between two jobs."""
    with blame("keep"):
        keep = choose(request.keep, KEEP_CHOICES)
    named = list(map(store.job, request.job_ids))
    for job in named:
        if not job.has_ended:
            raise BadInput(f"job {job.id} is {job['state']}, and needs its checkpoints")
    links: _Links = {}
    jobs = {each.id: each for job in named for each in (job, *job.descendants())}
    for job in jobs.values():
        pruned = jobs_pb2.Pruned(id=job.id, name=job["name"], state=job["state"])
        try:
            _check_is_idle(job)
            _prune(job, keep, pruned, links, request.remove)
        except BadInput as error:  # as when its plug-in is gone, which must stop no other job
            pruned.skipped = str(error)
        yield pruned


def note_pruning(store: Store, jobs: Iterable[jobs_pb2.Pruned]) -> None:
    """Apart from removing the files, which a full disk must not prevent."""
    if not (removed := [pruned for pruned in jobs if pruned.removed]):
        return
    with suppress(BadInput, sqlite3.OperationalError), store.transaction():
        for pruned in removed:
            store.job(pruned.id).log("info", f"pruned {pruned.checkpoints:,} of its checkpoints")
            keep_summaries(store, pruned.id)


def _check_is_idle(job: StoredJob) -> None:
    if not job.has_ended:
        raise BadInput("it has been resumed")
    if (pipeline := job["pipeline_id"]) and not job.store.job(pipeline).has_ended:
        raise BadInput(f"its pipeline {pipeline} has not ended")
    for held in job.waiting_users():
        raise BadInput(f"job {held.id} is waiting to use it")


def _prune(job: StoredJob, keep: str, pruned: jobs_pb2.Pruned, links: _Links, remove: bool) -> None:
    for task in job.tasks.where(plan=None):
        folder, last = job.task_folder(task["level"]), task["checkpoint_steps"]
        if not (stored := folder.checkpoint_steps()):
            continue
        kept = _kept(job, stored, last, keep)
        lost = [steps for steps in reversed(stored) if steps not in kept]
        if task["level"] is None:
            pruned.lost_steps.extend(lost)
            pruned.kept_steps.extend(sorted(kept))
        pruned.checkpoints += len(lost)
        pruned.ends_resuming |= last in lost
        pruned.can_resume = (pruned.can_resume or last in kept) and not pruned.ends_resuming
        paths = [*map(folder.checkpoint, lost), *(() if last in kept else folder.experience())]
        pruned.freed_bytes += sum(_freed_by(path, links) for path in paths)
        if remove and paths:
            pruned.removed = True
            folder.remove_checkpoints(paths, last)


def _kept(job: StoredJob, stored: list[int], last: int, keep: str) -> set[int]:
    """A crash can leave a checkpoint that is newer than the `last` on record."""
    if keep == "none":
        return set()
    spec = cast(TrainingSpec, job.spec)
    return {s for s in stored if spec.is_milestone(s) or (keep == "last" and s >= last)}


def _freed_by(path: Path, links: _Links) -> int:
    facts = path.stat()
    links[facts.st_ino] = links.get(facts.st_ino, facts.st_nlink) - 1
    return 0 if links[facts.st_ino] else facts.st_size
