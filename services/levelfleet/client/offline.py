"""A home's jobs while no cluster in it can be asked, and finding a job wherever it is."""

import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from levelfleet.client.client import Client, printable
from levelfleet.client.elsewhere import describe_elsewhere, jobs_elsewhere, log_elsewhere
from levelfleet.client.handle import JobHandle
from levelfleet.client.job_folder import JobFolder
from levelfleet.coordinator.deleting import delete_job, folders_to_delete, remove
from levelfleet.coordinator.disk_use import DiskUse
from levelfleet.coordinator.views import describe_job, describe_jobs
from levelfleet.core.errors import BadInput, ClusterError
from levelfleet.core.layout import JOB_ID
from levelfleet.jobs.status import JobStatus, LogLine
from levelfleet.store.home import Home, PathLike
from levelfleet.store.jobs import STORE_NAME, Store
from levelfleet.transport.status import job_status
from levelfleet.transport.v1 import jobs_pb2


def open_job(job: PathLike, home: PathLike | None = None, address: str | None = None) -> JobHandle:
    """A job by its id or its folder. An id needs no cluster, unless it is at an `address`."""
    if not re.fullmatch(JOB_ID, name := os.fspath(job)):
        return JobFolder(name)
    folder = Home(home)
    try:
        if address or folder.cluster():
            (found := Client(address, home=folder.path).job(name)).status()
            return found
        return stored_job(folder, name)
    except BadInput:
        if not Path(name).is_dir():  # a download is called as its job is
            raise
        return JobFolder(name)


def stored_job(home: Home, job_id: str) -> JobFolder:
    _describe(home, job_id := printable(job_id))  # refuses an unknown id
    return JobFolder(home.path / "jobs" / job_id, partial(_describe, home))


def stored_jobs(home: Home) -> list[JobStatus]:
    if owner := home.foreign_owner():
        jobs = jobs_elsewhere(home, owner)
    else:
        with _store(home) as store:
            jobs = describe_jobs(store, {})
    DiskUse().fill_in(jobs)
    return list(map(job_status, jobs))


def stored_log(home: Home, job_id: str, follow: bool) -> Iterator[LogLine]:
    """A serial run or another host may be writing it."""
    after, job_id = 0, printable(job_id)
    while True:
        is_live = follow and home.is_owned()
        if home.foreign_owner():
            has_ended, lines = log_elsewhere(home, job_id, after)
        else:
            with _store(home) as store:
                has_ended = (job := store.job(job_id)).has_ended
                lines = [LogLine(**row) for row in job.log_lines(after)]
        if lines:
            after = lines[-1].number
            yield from lines
        elif has_ended or not is_live:
            return
        else:
            time.sleep(0.5)


def delete_stored_job(home: Home, job_id: str) -> None:
    """The files go first, since a full disk has no room to record anything until they have."""
    job_id = stored_job(home, job_id).id  # before the lock, which would make a home of any folder
    with home.owned():
        with _store(home) as store:
            remove(folders_to_delete(store.job(job_id)))
        with _store(home, read_only=False) as store:
            remove(delete_job(store.job(job_id)))


def _describe(home: Home, job_id: str) -> jobs_pb2.Job:
    if owner := home.foreign_owner():
        return describe_elsewhere(home, owner, job_id)
    with _store(home) as store:
        return describe_job(store.job(job_id), {}, details=True)


@contextmanager
def _store(home: Home, read_only: bool = True) -> Iterator[Store]:
    if not (home.path / STORE_NAME).is_file():
        raise BadInput(
            f"there are no jobs in {home.path}; give --home, --address or a job's folder"
        )
    with closing(Store(home.path, read_only)) as store:
        try:
            yield store
        except sqlite3.DatabaseError as error:
            raise ClusterError(f"cannot use the job store in {home.path}: {error}") from None
