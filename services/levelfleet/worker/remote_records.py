"""One attempt's line to the coordinator. It serves as the task's `Records`."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import grpc

from levelfleet.core.errors import TaskError, cause_of
from levelfleet.core.records import FILE_NAMES, Ending, Progress, TaskFiles
from levelfleet.transport.rpc import TRANSIENT, Credentials, chunks
from levelfleet.transport.v1 import workers_pb2 as pb

_T = TypeVar("_T")
_CALL_SECONDS = 30.0
_TRANSFER_SECONDS = 600.0
_STORAGE_TRIES = 5
_MAX_CHARACTERS = 100_000


class Abandoned(Exception):
    """The coordinator has moved on from this attempt."""


class RemoteRecords:
    def __init__(
        self,
        stub: Any,
        credentials: Credentials,
        assignment: pb.Assignment,
        is_abandoned: Callable[[], bool],
    ) -> None:
        self._stub, self._metadata = stub, credentials.metadata
        self._assignment, self._attempt = assignment, assignment.attempt
        self._transfer = {"metadata": self._metadata, "timeout": _TRANSFER_SECONDS}
        self._is_abandoned = is_abandoned

    def checkpoint_steps(self) -> Sequence[int]:
        return self._assignment.checkpoint_steps

    def read_checkpoint(self, steps: int) -> bytes:
        return self._read(steps=steps)

    def initial_policy(self) -> bytes | None:
        return self._read(initial_policy=True) if self._assignment.has_initial_policy else None

    def read_file(self, path: str) -> bytes:
        return self._read(path=path)

    def _read(self, **which: Any) -> bytes:
        request = pb.ReadCheckpointRequest(attempt=self._attempt, **which)
        download = partial(self._stub.ReadCheckpoint, request, **self._transfer)
        return self._retry(lambda: b"".join(part.data for part in download()))

    def begin(self, steps: int, versions: dict[str, str]) -> None:
        request = pb.BeginRequest(attempt=self._attempt, steps=steps, versions=versions)
        self._call(self._stub.Begin, request)

    def save(self, steps: int, files: TaskFiles) -> None:
        def parts() -> Iterator[pb.SavePart]:
            for name in FILE_NAMES:
                pieces: Iterator[Any] = chunks(getattr(files, name))
                yield from (pb.SavePart(**{name: piece}) for piece in pieces)
            number = files.experience_number
            yield pb.SavePart(
                attempt=self._attempt, steps=steps, experience_number=number, last=True
            )

        self._retry(lambda: self._stub.Save(parts(), **self._transfer))

    def report(self, progress: Progress) -> None:
        fields: dict[str, Any] = vars(progress) | {"rows": [{"values": r} for r in progress.rows]}
        self._call(self._stub.Report, pb.ReportRequest(attempt=self._attempt, **fields))

    def log(self, severity: str, message: str, waiting: bool = False) -> None:
        request = pb.LogRequest(
            attempt=self._attempt, severity=severity, message=_sendable(message), waiting=waiting
        )
        with suppress(Abandoned, TaskError):  # no task should end over a log line
            self._call(self._stub.Log, request)

    def end(self, worker: str, ending: Ending) -> None:
        """Goes on until it is on record, or the task would count as running for ever."""
        while True:
            fields: dict[str, Any] = vars(ending) | {"error": _sendable(ending.error)}
            fields["episodes"] = [played._asdict() for played in ending.episodes]
            try:
                request = pb.EndRequest(attempt=self._attempt, worker=worker, **fields)
                return self._call(self._stub.End, request)
            except Abandoned:
                return
            except (TaskError, TypeError, ValueError) as error:
                if ending.outcome == "finished":  # the results themselves may be what is refused
                    ending = Ending("hopeless", f"cannot store its results: {cause_of(error)}")
                time.sleep(1)

    def _call(self, method: Any, request: Any) -> None:
        self._retry(lambda: method(request, metadata=self._metadata, timeout=_CALL_SECONDS))

    def _retry(self, call: Callable[[], _T]) -> _T:
        """Every call is safe to repeat."""
        storage_errors = 0
        while not self._is_abandoned():
            try:
                return call()
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                    break
                is_storage = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
                storage_errors += is_storage
                may_pass = (
                    storage_errors < _STORAGE_TRIES if is_storage else error.code() in TRANSIENT
                )
                if not may_pass:
                    raise TaskError(error.details()) from None
            time.sleep(0.2)
        raise Abandoned


def _sendable(text: str) -> str:
    """An env's error may be of any length, and hold what UTF-8 cannot."""
    return text[:_MAX_CHARACTERS].encode(errors="backslashreplace").decode()
