"""A home's jobs while no cluster runs in it, and finding a job wherever it is."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from levelfleet.client.client import Client
from levelfleet.client.handle import JobHandle
from levelfleet.client.job_folder import JobFolder
from levelfleet.cluster.home import Home, PathLike
from levelfleet.coordinator.deleting import delete_job, remove
from levelfleet.coordinator.disk_use import DiskUse
from levelfleet.coordinator.ledger import STORE_NAME, Ledger
from levelfleet.coordinator.views import describe_job, describe_jobs
from levelfleet.errors import BadInput
from levelfleet.layout import JOB_ID
from levelfleet.settings import Settings
from levelfleet.status import JobStatus, job_status


def open_job(job: PathLike, home: PathLike | None = None, address: str | None = None) -> JobHandle:
    """A job by its id or its folder. An id needs no cluster, unless it is at an `address`."""
    if not re.fullmatch(JOB_ID, name := os.fspath(job)):
        return JobFolder(name)
    folder = Home(home)
    try:
        if address or folder.cluster():
            (found := Client(address, home=folder.path).job(name)).status()
            return found
        stored_status(folder, name)
    except BadInput:
        if not Path(name).is_dir():  # a download is called as its job is
            raise
        return JobFolder(name)
    return JobFolder(folder.path / "jobs" / name, partial(stored_status, folder))


def stored_status(home: Home, job_id: str) -> JobStatus:
    with _ledger(home) as ledger:
        return job_status(describe_job(ledger, job_id, {}, details=True))


def stored_jobs(home: Home) -> list[JobStatus]:
    with _ledger(home) as ledger:
        DiskUse().fill_in(jobs := describe_jobs(ledger, {}))
    return list(map(job_status, jobs))


def delete_stored_job(home: Home, job_id: str) -> None:
    with _ledger(home) as ledger, home.owned():
        remove(delete_job(ledger, job_id))


@contextmanager
def _ledger(home: Home) -> Iterator[Ledger]:
    if not (home.path / STORE_NAME).is_file():
        raise BadInput(
            f"there are no jobs in {home.path}; give --home, --address or a job's folder"
        )
    with closing((ledger := Ledger(home.path, Settings())).store):
        yield ledger
