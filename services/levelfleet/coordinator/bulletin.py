"""`progress.jsonl`: what a home's owner tells other hosts, which must not open its store."""

import json
import math
import time
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError

from levelfleet.coordinator.views import Activities, describe_job, describe_jobs
from levelfleet.core.errors import ClusterError
from levelfleet.core.files import write_atomically
from levelfleet.core.settings import Settings
from levelfleet.store.home import BULLETIN_NAME, Home
from levelfleet.store.jobs import ENDED, Store
from levelfleet.transport.v1 import jobs_pb2

LOG_LINES = 500
_MOST_WAITING = 20
"""So many of the jobs that have not started are given with their details."""
# It is written again after so many times as long as that took.
_PATIENCE = 200


class Bulletin:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._pause = store, 2 * settings.heartbeat
        self._due = -math.inf
        self._published: object = None

    def publish(self, activities: Callable[[], Activities]) -> None:
        """Does nothing if it is too soon, or if nothing has changed."""
        if time.monotonic() < self._due:
            return
        began, store, now = time.thread_time(), self._store, activities()
        state = (store.changes, [(each.waiting, each.workers) for each in now.values()])
        if state != self._published:
            jobs = describe_jobs(store, now)
            # One that has ended has its details in its folder.
            started = [job for job in jobs if job.started_at and job.state not in ENDED]
            waiting = (j for j in jobs if j.state == "queued" and not (j.started_at or j.pipeline))
            for job in (*started, *islice(waiting, _MOST_WAITING)):
                job.CopyFrom(describe_job(store.job(job.id), now, details=True))
            # As JSON, thousands of jobs would take a second to write, and another to read.
            packed = b64encode(jobs_pb2.JobList(jobs=jobs).SerializeToString()).decode()
            log = "".join(f"{json.dumps(dict(row))}\n" for row in store.newest_log(LOG_LINES))
            with suppress(OSError):
                data = f"{json.dumps({'jobs': packed})}\n{log}".encode()
                write_atomically(store.home / BULLETIN_NAME, data, durable=False)
                self._published = state
        self._due = time.monotonic() + max(self._pause, _PATIENCE * (time.thread_time() - began))


def read_bulletin(home: Home) -> tuple[dict[str, jobs_pb2.Job], list[dict[str, Any]]]:
    """Jobs by id, and the newest lines of their logs. Both are empty while the owner starts."""
    path = home.path / BULLETIN_NAME
    try:
        status, *log = path.read_bytes().splitlines()
        jobs = jobs_pb2.JobList.FromString(b64decode(json.loads(status)["jobs"])).jobs
        return {job.id: job for job in jobs}, list(map(json.loads, log))
    except FileNotFoundError:
        return {}, []
    except (OSError, ValueError, KeyError, TypeError, DecodeError) as error:
        raise ClusterError(f"cannot read {path}: {error}") from None
