"""A home's jobs while no cluster in it can be asked, and finding a job wherever it is."""

import time
from collections.abc import Iterator
from functools import partial

from levelfleet.client.client import Client
from levelfleet.client.elsewhere import describe_elsewhere, jobs_elsewhere, log_elsewhere
from levelfleet.client.handle import JobHandle
from levelfleet.client.job_folder import JobFolder, job_or_folder
from levelfleet.client.stored import open_store, stored_id
from levelfleet.coordinator.deleting import delete_job, folders_to_delete, remove
from levelfleet.coordinator.disk_use import DiskUse
from levelfleet.coordinator.views import describe_job, describe_jobs
from levelfleet.jobs.status import JobStatus, LogLine
from levelfleet.store.home import Home, PathLike
from levelfleet.transport.status import job_status
from levelfleet.transport.v1 import jobs_pb2


def open_job(job: PathLike, home: PathLike | None = None, address: str | None = None) -> JobHandle:
    """A job by its id, its name or its folder. It needs no cluster, unless it has an `address`."""
    return job_or_folder(job, partial(find_job, home=home, address=address))


def find_job(name: str, home: PathLike | None = None, address: str | None = None) -> JobHandle:
    if address or Home(home).cluster():
        (found := Client(address, home=home).job(name)).status()
        return found
    return stored_job(Home(home), name)


def stored_job(home: Home, name: str) -> JobFolder:
    return JobFolder(home.path / "jobs" / stored_id(home, name), partial(_describe, home))


def stored_jobs(home: Home) -> list[JobStatus]:
    if owner := home.foreign_owner():
        jobs = jobs_elsewhere(home, owner)
    else:
        with open_store(home) as store:
            jobs = describe_jobs(store, {})
    DiskUse().fill_in(jobs)
    return list(map(job_status, jobs))


def stored_log(home: Home, job_id: str, follow: bool) -> Iterator[LogLine]:
    """A serial run or another host may be writing it."""
    after, job_id = 0, stored_id(home, job_id)
    while True:
        is_live = follow and home.is_owned()
        if home.foreign_owner():
            has_ended, lines = log_elsewhere(home, job_id, after)
        else:
            with open_store(home) as store:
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
    job_id = stored_id(home, job_id)  # before the lock, which would make a home of any folder
    with home.owned():
        with open_store(home) as store:
            remove(folders_to_delete(store.job(job_id)))
        with open_store(home, read_only=False) as store:
            remove(delete_job(store.job(job_id)))


def _describe(home: Home, job_id: str) -> jobs_pb2.Job:
    if owner := home.foreign_owner():
        return describe_elsewhere(home, owner, job_id)
    with open_store(home) as store:
        return describe_job(store.job(job_id), {}, details=True)
