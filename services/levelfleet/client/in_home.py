"""Answers what a coordinator would, from a home in which no cluster can be asked."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from levelfleet.client.elsewhere import describe_elsewhere, jobs_elsewhere
from levelfleet.client.stored import open_store, require_store, stored_ids
from levelfleet.coordinator.deleting import delete_jobs, folders_of, jobs_to_delete, remove
from levelfleet.coordinator.disk_use import DiskUse
from levelfleet.coordinator.labels import relabel
from levelfleet.coordinator.pruning import note_pruning, prune_jobs
from levelfleet.coordinator.views import describe_job, describe_jobs
from levelfleet.core.errors import ClusterError
from levelfleet.store.disk import has_plenty
from levelfleet.store.home import Home
from levelfleet.store.jobs import STORE_NAME
from levelfleet.transport.v1 import jobs_pb2 as pb


class InHome:
    """On a full disk, files go before anything is recorded, as there is no room until then."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def call(self, method: str, request: Any) -> Any:
        return getattr(self, method)(request)

    def Find(self, request: pb.FindRequest) -> pb.Found:
        return pb.Found(job_ids=stored_ids(self._home, request.texts))

    def Status(self, request: pb.JobRequest) -> pb.Job:
        if owner := self._home.foreign_owner():
            return describe_elsewhere(self._home, owner, request.job_id)
        with open_store(self._home) as store:
            return describe_job(store.job(request.job_id), {}, details=True)

    def List(self, request: pb.ListRequest) -> pb.JobList:
        if owner := self._home.foreign_owner():
            jobs = jobs_elsewhere(self._home, owner)
        elif not (self._home.path / STORE_NAME).is_file():
            jobs = []
        else:
            with open_store(self._home) as store:
                jobs = describe_jobs(store, {})
        DiskUse().fill_in(jobs)
        return pb.JobList(jobs=jobs)

    def Label(self, request: pb.LabelRequest) -> pb.Job:
        with self._owned(), open_store(self._home, read_only=False) as store:
            relabel(store, request)
            return describe_job(store.job(request.job_id), {}, details=True)

    def Prune(self, request: pb.PruneRequest) -> pb.PruneReport:
        if not request.remove and not self._home.foreign_owner():
            with open_store(self._home) as store:
                return pb.PruneReport(jobs=prune_jobs(store, request))
        with self._owned():
            with open_store(self._home) as store:
                report = pb.PruneReport(jobs=prune_jobs(store, request))
            with suppress(ClusterError), open_store(self._home, read_only=False) as store:
                note_pruning(store, report.jobs)
        return report

    def Delete(self, request: pb.DeleteRequest) -> pb.Deleted:
        with self._owned():
            if not has_plenty(self._home.path):
                with open_store(self._home) as store:
                    remove(store.home, folders_of(jobs_to_delete(store, request.job_ids)))
            with open_store(self._home, read_only=False) as store:
                remove(store.home, delete_jobs(store, request.job_ids))
        return pb.Deleted()

    @contextmanager
    def _owned(self) -> Iterator[None]:
        require_store(self._home)  # the lock would make a home of any folder
        try:
            with self._home.owned():
                yield
        except OSError as error:
            raise ClusterError(f"cannot change {error.filename}: {error.strerror}") from None
