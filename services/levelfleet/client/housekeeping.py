"""Renaming, tagging, pruning and deleting, which are the same with a cluster and without."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from levelfleet.core.layout import KEEP_CHOICES
from levelfleet.core.naming import printable
from levelfleet.jobs.status import JobStatus, Pruned
from levelfleet.transport.messages import from_message
from levelfleet.transport.status import job_status
from levelfleet.transport.v1 import jobs_pb2 as pb

Call = Callable[[str, Any], Any]
"""Asks a coordinator, or a home's store in its place: from a method and a request to the answer."""


class Housekept(ABC):
    id: str

    @abstractmethod
    def _call(self, method: str, request: Any) -> Any: ...

    def rename(self, name: str) -> JobStatus:
        return self._relabel(name=printable(str(name)))

    def tag(self, *tags: str, remove: str | Iterable[str] = ()) -> JobStatus:
        """Adds `tags`, and takes off those in `remove`."""
        remove = [remove] if isinstance(remove, str) else remove
        added, removed = ([printable(str(tag)) for tag in each] for each in (tags, remove))
        return self._relabel(add_tags=added, remove_tags=removed)

    def prune(self, keep: str = KEEP_CHOICES[0], *, yes: bool = False) -> list[Pruned]:
        """Tells which checkpoints of a job that has ended would go. With `yes`, removes them."""
        return prune(self._call, [self.id], keep, yes)

    def delete(self) -> None:
        """Removes a job that has ended, and all its files, for good."""
        self._call("Delete", pb.DeleteRequest(job_ids=[self.id]))

    def _relabel(self, **changes: Any) -> JobStatus:
        return job_status(self._call("Label", pb.LabelRequest(job_id=self.id, **changes)))


def find_ids(call: Call, names: Iterable[str]) -> list[str]:
    """Each job once, however often it is named."""
    return list(dict.fromkeys(call("Find", pb.FindRequest(texts=map(printable, names))).job_ids))


def prune(call: Call, job_ids: Iterable[str], keep: str, remove: bool) -> list[Pruned]:
    """Jobs that have nothing to free are left out."""
    request = pb.PruneRequest(job_ids=job_ids, keep=printable(keep), remove=remove)
    return [
        from_message(Pruned, job, lost_steps=list(job.lost_steps), kept_steps=list(job.kept_steps))
        for job in call("Prune", request).jobs
        if job.checkpoints or job.freed_bytes or job.skipped
    ]
