"""The gRPC service through which workers get orders and hand in results."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc

from levelfleet.coordinator.api.refusals import Stale, refusing
from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.coordinator.scheduling.group import Group
from levelfleet.coordinator.scheduling.scheduler import Scheduler
from levelfleet.core.episodes import EpisodeResult
from levelfleet.core.errors import BadInput
from levelfleet.core.records import FILE_NAMES, Ending, Progress, TaskFiles
from levelfleet.core.settings import Settings
from levelfleet.store.folders import file_in
from levelfleet.transport.messages import from_message
from levelfleet.transport.rpc import chunks
from levelfleet.transport.v1 import workers_pb2 as pb
from levelfleet.transport.v1 import workers_pb2_grpc


@refusing
class WorkersApi(workers_pb2_grpc.WorkersServicer):
    """No handler awaits between checking an attempt and writing for it, so none writes late."""

    def __init__(self, lifecycle: Lifecycle, scheduler: Scheduler, settings: Settings) -> None:
        self._lifecycle, self._scheduler, self._settings = lifecycle, scheduler, settings

    async def Poll(self, request: pb.PollRequest, context: Any) -> pb.Orders:
        workers = self._scheduler.pool.workers
        if worker := workers.get(request.worker):
            self._scheduler.register(worker, request)
            if worker.revision == request.revision:
                worker.orders_changed.clear()
                seconds = self._scheduler.pace(self._settings.heartbeat)
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(worker.orders_changed.wait(), seconds)
        if request.worker not in workers:
            await context.abort(grpc.StatusCode.NOT_FOUND, "this worker has been replaced")
        return self._scheduler.orders(workers[request.worker])

    async def Begin(self, request: pb.BeginRequest, context: Any) -> pb.Empty:
        self._scheduler.begin(self._group(request.attempt), request.steps, request.versions)
        return pb.Empty()

    async def Report(self, request: pb.ReportRequest, context: Any) -> pb.Empty:
        group = self._group(request.attempt)
        rows = [dict(row.values) for row in request.rows]
        self._lifecycle.report(group.attempt, from_message(Progress, request, rows=rows))
        group.notice = None
        return pb.Empty()

    async def Log(self, request: pb.LogRequest, context: Any) -> pb.Empty:
        group = self._group(request.attempt)
        (attempt := group.attempt).log(request.severity, request.message)
        if request.waiting:
            group.notice, attempt.steps_per_second = request.message, 0.0
        return pb.Empty()

    async def Save(self, parts: AsyncIterator[pb.SavePart], context: Any) -> pb.Empty:
        pieces: dict[str, list[bytes]] = {name: [] for name in FILE_NAMES}
        async for part in parts:
            for name, received in pieces.items():
                received.append(getattr(part, name))
            if part.last:
                group = self._group(part.attempt)
                whole = {name: b"".join(received) for name, received in pieces.items()}
                files = TaskFiles(**whole, experience_number=part.experience_number)
                self._lifecycle.save(group.attempt, part.steps, files)
                if files.experience and group.stop_by:  # it is busy, and not stuck
                    group.stop_by = time.monotonic() + self._settings.stop_timeout
                return pb.Empty()
        raise BadInput("the files were cut short")

    async def ReadCheckpoint(
        self, request: pb.ReadCheckpointRequest, context: Any
    ) -> AsyncIterator[pb.CheckpointPart]:
        attempt = self._group(request.attempt).attempt
        folder = attempt.folder
        path = folder.initial_policy if request.initial_policy else folder.checkpoint(request.steps)
        if request.path:
            if not (found := file_in(attempt.job.folder, request.path)):
                raise BadInput(f"the job's folder has lost {request.path[:200]!r}")
            path = found
        for data in chunks(await asyncio.to_thread(path.read_bytes)):
            yield pb.CheckpointPart(data=data)

    async def End(self, request: pb.EndRequest, context: Any) -> pb.Empty:
        group = self._group(request.attempt)
        if not (worker := next((w for w in group.workers if w.name == request.worker), None)):
            raise Stale(f"{request.worker[:80]} has left this attempt")
        episodes = [
            EpisodeResult(*(getattr(e, name) for name in EpisodeResult._fields))
            for e in request.episodes
        ]
        self._scheduler.conclude(group, worker, from_message(Ending, request, episodes=episodes))
        self._scheduler.tick()
        return pb.Empty()

    def _group(self, attempt: pb.AttemptId) -> Group:
        group = self._scheduler.groups.get(attempt.task)
        if group is None or group.attempt.number != attempt.number:
            raise Stale(f"attempt {attempt.number} of task {attempt.task} is over")
        return group
