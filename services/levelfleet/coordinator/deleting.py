"""Deletes jobs."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from levelfleet.coordinator.mirrors import mirror_folder
from levelfleet.core.errors import BadInput
from levelfleet.store.jobs import Store, StoredJob


def delete_job(job: StoredJob) -> list[Path]:
    """Returns the paths to `remove`."""
    folders = folders_to_delete(job)
    with job.store.transaction():
        for each in (job, *job.children()):
            each.forget()
    return job.store.unused_uploads() + folders


def folders_to_delete(job: StoredJob) -> list[Path]:
    """Refuses if the job has to stay. It only reads."""
    if not job.has_ended:
        raise BadInput(f"job {job.id} is {job['state']}; cancel it first")
    if job["pipeline_id"]:
        raise BadInput(f"job {job.id} is part of a pipeline; delete {job['pipeline_id']}")
    for each in (jobs := (job, *job.children())):
        for held in job.store.held_jobs(mentioning=each.id):
            raise BadInput(f"job {held.id} is waiting to use job {each.id}; cancel it first")
    return _folders(jobs)


def leftovers(store: Store) -> list[Path]:
    """Of deletions that a crash cut short."""
    return [path for path in _folders(store.deleted_jobs()) if path.exists()]


def remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _folders(jobs: Iterable[StoredJob]) -> list[Path]:
    return [path for job in jobs for path in (job.folder, mirror_folder(job.store.home, job.id))]
