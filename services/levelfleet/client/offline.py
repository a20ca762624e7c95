"""A home's jobs while no cluster in it can be asked, and finding a job wherever it is."""

import time
from collections.abc import Iterator
from functools import partial

from levelfleet.client.calls import calls_to
from levelfleet.client.client import Client
from levelfleet.client.elsewhere import log_elsewhere
from levelfleet.client.handle import JobHandle
from levelfleet.client.in_home import InHome
from levelfleet.client.job_folder import JobFolder, job_or_folder
from levelfleet.client.listing import JobFilter, Words, every_job
from levelfleet.client.stored import open_store, stored_id
from levelfleet.jobs.status import JobStatus, LogLine
from levelfleet.store.home import Home, PathLike
from levelfleet.transport.status import job_status


def open_job(job: PathLike, home: PathLike | None = None, address: str | None = None) -> JobHandle:
    """A job by its id, its name or its folder. It needs no cluster, unless it has an `address`."""
    return job_or_folder(job, partial(find_job, home=home, address=address))


def find_job(name: str, home: PathLike | None = None, address: str | None = None) -> JobHandle:
    if address or Home(home).cluster():
        (found := Client(address, home=home).job(name)).status()
        return found
    return stored_job(Home(home), name)


def stored_job(home: Home, name: str) -> JobFolder:
    return JobFolder(home.path / "jobs" / stored_id(home, name), InHome(home).call)


def list_jobs(
    home: PathLike | None = None,
    address: str | None = None,
    *,
    state: Words = None,
    tag: Words = None,
    game: Words = None,
    method: Words = None,
) -> list[JobStatus]:
    """As `Client.jobs`. It needs no cluster, unless it has an `address`."""
    wanted = JobFilter(state, tag, game, method)
    return list(map(job_status, wanted.apply(every_job(calls_to(home, address)))))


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
