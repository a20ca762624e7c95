"""How much space each job's folder takes."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from levelfleet.transport.v1 import jobs_pb2

# A running job is measured again after so many times as long as that took.
_PATIENCE = 500


class DiskUse:
    """Sets each job's `disk_bytes`. It touches no store, so it can run in a thread."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, float, float]] = {}
        """By job: its bytes, when it had finished, and until when that holds if it had not."""

    def fill_in(self, jobs: Sequence[jobs_pb2.Job]) -> None:
        self._known = known = {job.id: self._measure(job) for job in jobs}
        sizes = Counter({job.id: known[job.id][0] for job in jobs})
        for job in jobs:
            sizes[job.pipeline] += known[job.id][0]
        for job in jobs:
            job.disk_bytes = sizes[job.id]

    def _measure(self, job: jobs_pb2.Job) -> tuple[int, float, float]:
        began, known = time.monotonic(), self._known.get(job.id)
        if known and known[1] == job.finished_at and (job.finished_at or began < known[2]):
            return known
        sizes = {}
        for parent, _, names in os.walk(job.folder):
            for name in names:
                with suppress(OSError):
                    facts = os.lstat(f"{parent}/{name}")
                    sizes[facts.st_ino] = facts.st_size
        return sum(sizes.values()), job.finished_at, began + _PATIENCE * (time.monotonic() - began)
