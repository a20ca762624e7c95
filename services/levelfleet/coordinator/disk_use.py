"""How much space each job's folder takes."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from levelfleet.transport.v1 import jobs_pb2

# A running job is measured again after so many times as long as that took.
_PATIENCE = 500


class DiskUse:
    """Sets the `disk_bytes` that are not known. It touches no store, so it can run in a thread."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, float, float]] = {}
        """By job: its bytes, when it had finished, and until when that holds."""

    def fill_in(self, jobs: Sequence[jobs_pb2.Job]) -> None:
        unmeasured = [job for job in jobs if not job.HasField("disk_bytes")]
        self._known = known = {job.id: self._measure(job) for job in unmeasured}
        for job in unmeasured:
            job.disk_bytes = known[job.id][0]
        by_id = {job.id: job for job in jobs}
        for job in reversed(jobs):  # each comes after the one that it belongs to
            if pipeline := by_id.get(job.pipeline):
                pipeline.disk_bytes += job.disk_bytes

    def _measure(self, job: jobs_pb2.Job) -> tuple[int, float, float]:
        began, known = time.monotonic(), self._known.get(job.id)
        if known and known[1] == job.finished_at and began < known[2]:
            return known
        size = bytes_in(job.folder)
        return size, job.finished_at, began + _PATIENCE * (time.monotonic() - began)


def bytes_in(folder: str) -> int:
    """A file with several names counts once."""
    sizes, folders = {}, [folder]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    else:
                        sizes[entry.inode()] = entry.stat(follow_symlinks=False).st_size
    return sum(sizes.values())
