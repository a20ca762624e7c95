"""The public gRPC service."""

import asyncio
import platform
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Any

from levelfleet.coordinator.api.refusals import refusing
from levelfleet.coordinator.deleting import delete_jobs, remove
from levelfleet.coordinator.delivery import Delivery
from levelfleet.coordinator.disk_use import DiskUse
from levelfleet.coordinator.forking import spec_of_fork
from levelfleet.coordinator.labels import relabel
from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.coordinator.profiles import profile_job
from levelfleet.coordinator.pruning import note_pruning, prune_jobs
from levelfleet.coordinator.scheduling.scheduler import Scheduler
from levelfleet.coordinator.views import describe_job, describe_jobs
from levelfleet.core.errors import BadInput, SpecError
from levelfleet.core.versions import library_versions
from levelfleet.spec.job import amend, load_in
from levelfleet.spec.reading import MAX_CHARACTERS, read_bytes
from levelfleet.store.folders import file_in, files_in
from levelfleet.store.inputs import MAX_UPLOAD_BYTES, store_upload
from levelfleet.store.jobs import ENDED
from levelfleet.transport.rpc import CHUNK_BYTES
from levelfleet.transport.v1 import jobs_pb2 as pb
from levelfleet.transport.v1 import jobs_pb2_grpc

_WATCH_SECONDS = 0.2


@refusing
class JobsApi(jobs_pb2_grpc.JobsServicer):
    def __init__(self, lifecycle: Lifecycle, scheduler: Scheduler, ray_address: str) -> None:
        self._lifecycle, self._scheduler, self._ray_address = lifecycle, scheduler, ray_address
        self._store, self._disk_use = lifecycle.store, DiskUse()

    async def Submit(self, request: pb.SubmitRequest, context: Any) -> pb.Job:
        spec = await asyncio.to_thread(lambda: load_in(None, _mapping(request.spec)))
        if not (job_id := self._store.job_of_request(request.request_id)):
            job_id = self._lifecycle.submit(spec, request.request_id, self._scheduler.admit(spec))
            self._scheduler.tick()
        return self._describe(job_id, details=False)

    async def Upload(self, chunks: AsyncIterator[pb.Chunk], context: Any) -> pb.Uploaded:
        data = bytearray()
        async for chunk in chunks:
            data += chunk.data
            if len(data) > MAX_UPLOAD_BYTES:
                raise BadInput(f"it is larger than the limit of {MAX_UPLOAD_BYTES >> 20} MiB")
        name = await asyncio.to_thread(store_upload, self._store.home, bytes(data))
        return pb.Uploaded(name=name)

    async def Resume(self, request: pb.ResumeRequest, context: Any) -> pb.Job:
        if not self._store.job_of_request(request.request_id):
            spec = amend(self._store.job(request.job_id).spec, _mapping(request.changes or "{}"))
            warnings = self._scheduler.admit(spec)
            self._lifecycle.resume(request.job_id, spec, request.request_id, warnings)
            self._scheduler.tick()
        return self._describe(request.job_id)

    async def Fork(self, request: pb.ForkRequest, context: Any) -> pb.Job:
        if not (job_id := self._store.job_of_request(request.request_id)):
            spec = spec_of_fork(self._store.job(request.job_id), _mapping(request.changes or "{}"))
            steps, warnings = request.steps or None, self._scheduler.admit(spec)
            job_id = self._lifecycle.fork(request.job_id, steps, spec, request.request_id, warnings)
            self._scheduler.tick()
        return self._describe(job_id, details=False)

    async def Import(self, parts: AsyncIterator[pb.ImportPart], context: Any) -> pb.Job:
        with closing(Delivery(self._store.home)) as delivery:
            async for part in parts:
                if part.HasField("end"):
                    break
                await asyncio.to_thread(delivery.add, part.job_id, part.path, part.data)
            else:
                raise BadInput("the files were cut short")
            arrivals, end = await asyncio.to_thread(delivery.check), part.end
            if not (job_id := self._store.job_of_request(end.request_id)):
                job_id = self._lifecycle.take_in(
                    arrivals, end.trust_code, end.new_id, end.request_id
                )
        return self._describe(job_id, details=False)

    async def Trust(self, request: pb.JobRequest, context: Any) -> pb.Job:
        self._lifecycle.trust(request.job_id)
        return self._describe(request.job_id)

    async def Cancel(self, request: pb.JobRequest, context: Any) -> pb.Job:
        self._scheduler.cancel(request.job_id)
        job = self._store.job(request.job_id)
        while job["cancelling"] and not job.has_ended:
            await asyncio.sleep(0.05)
        return self._describe(request.job_id)

    async def Delete(self, request: pb.DeleteRequest, context: Any) -> pb.Deleted:
        paths = delete_jobs(self._store, request.job_ids)
        await asyncio.to_thread(remove, self._store.home, paths)
        return pb.Deleted()

    async def Label(self, request: pb.LabelRequest, context: Any) -> pb.Job:
        relabel(self._store, request)
        return self._describe(request.job_id)

    async def Prune(self, request: pb.PruneRequest, context: Any) -> pb.PruneReport:
        report = pb.PruneReport()
        try:
            for pruned in prune_jobs(
                self._store, request
            ):  # not in a thread: a resume could cut in
                report.jobs.append(pruned)
                await asyncio.sleep(0)
        finally:
            note_pruning(self._store, report.jobs)
        return report

    async def List(self, request: pb.ListRequest, context: Any) -> pb.JobList:
        jobs = describe_jobs(self._store, self._scheduler.activities())
        await asyncio.to_thread(self._disk_use.fill_in, jobs)
        return pb.JobList(jobs=jobs)

    async def Find(self, request: pb.FindRequest, context: Any) -> pb.Found:
        return pb.Found(job_ids=[self._store.find(text).id for text in request.texts])

    async def Status(self, request: pb.JobRequest, context: Any) -> pb.Job:
        return self._describe(request.job_id)

    async def Watch(self, request: pb.JobRequest, context: Any) -> AsyncIterator[pb.Job]:
        sent = None
        while (job := self._describe(request.job_id, details=False)).state not in ENDED:
            if job != sent:
                yield (sent := job)
            # A summary reads every level's row, so large jobs are looked at less often.
            await asyncio.sleep(_WATCH_SECONDS * (1 + job.tasks / 5000))
        yield self._describe(request.job_id)

    async def Logs(self, request: pb.LogsRequest, context: Any) -> AsyncIterator[pb.LogLine]:
        after = request.after
        while True:
            ended = (job := self._store.job(request.job_id)).has_ended
            if lines := [pb.LogLine(**row) for row in job.log_lines(after)]:
                after = lines[-1].number
                for line in lines:
                    yield line
            elif ended or not request.follow:
                return
            else:
                await asyncio.sleep(_WATCH_SECONDS)

    async def DescribeProfile(self, request: pb.JobRequest, context: Any) -> pb.Profile:
        return profile_job(self._store.job(request.job_id))

    async def ListFiles(self, request: pb.JobRequest, context: Any) -> pb.FileList:
        folder = self._store.job(request.job_id).folder
        return pb.FileList(paths=await asyncio.to_thread(files_in, folder))

    async def Download(self, request: pb.DownloadRequest, context: Any) -> AsyncIterator[pb.Chunk]:
        folder = self._store.job(request.job_id).folder
        if not (path := file_in(folder, request.path)):
            raise BadInput(f"job {request.job_id} has no file {request.path[:200]!r}")
        with path.open("rb") as file:
            while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield pb.Chunk(data=data)

    async def DescribeCluster(self, request: Any, context: Any) -> pb.Cluster:
        return pb.Cluster(
            version=library_versions()["levelfleet"],
            python_version=platform.python_version(),
            ray_version=library_versions()["ray"],
            ray_address=self._ray_address,
            nodes=[
                pb.Node(host=node.host, roles=node.roles, cpus=node.cpus, gpus=node.gpus)
                for node in self._scheduler.pool.nodes
            ],
        )

    def _describe(self, job_id: str, details: bool = True) -> pb.Job:
        return describe_job(self._store.job(job_id), self._scheduler.activities(), details)


def _mapping(text: str) -> dict[str, Any]:
    """Anything else could be taken for a path on this machine."""
    if not isinstance(data := read_bytes(text.encode(), MAX_CHARACTERS), dict):
        raise SpecError("a spec is a mapping of fields")
    return data
