"""Calls to a coordinator that outlast its restarts."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from levelfleet.core.errors import BadInput, ClusterError, UnknownJob
from levelfleet.core.settings import Settings
from levelfleet.transport.rpc import TRANSIENT, Credentials, open_channel
from levelfleet.transport.v1 import jobs_pb2_grpc

_T = TypeVar("_T")
_FIRST_CONTACT_SECONDS = 3.0
_CALL_SECONDS = 120.0


class Connection:
    def __init__(
        self, locate: Callable[[], str | None], credentials: Credentials, *, trusted: bool
    ) -> None:
        """`locate` gives the address, which a restart may change, or None while there is none.

        A coordinator that is `trusted` to exist, or has once answered, is waited for when it is
        down. Any other address is given up on quickly, as it may be a typing error.
        """
        self._locate, self._credentials, self._trusted = locate, credentials, trusted
        self._patience = Settings.from_environment().reconnect_timeout
        self._failing_since: float | None = None
        self._open(locate() or "")

    def _open(self, address: str) -> None:
        self.address = address
        self._channel = open_channel(address, self._credentials)
        self._stub = jobs_pb2_grpc.JobsStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def call(self, method: str, request: Any) -> Any:
        return self.retry(lambda: self.open_stream(method, request, _CALL_SECONDS))

    def open_stream(self, method: str, request: Any, timeout: float | None = None) -> Any:
        call = getattr(self._stub, method)
        return call(request, metadata=self._credentials.metadata, timeout=timeout)

    def retry(self, attempt: Callable[[], _T]) -> _T:
        self._failing_since = None
        while True:
            try:
                result = attempt()
            except grpc.RpcError as error:
                self._wait_or_raise(error)
            else:
                self._trusted = True
                return result

    def stream(self, method: str, request: Any, timeout: float | None = None) -> Iterator[Any]:
        """Asks again whenever the stream breaks, with `request` as it is by then."""
        deadline = None if timeout is None else time.monotonic() + timeout
        self._failing_since = None
        while True:
            left = None if deadline is None else max(deadline - time.monotonic(), 0.1)
            messages = self.open_stream(method, request, left)
            try:
                for message in messages:
                    self._trusted, self._failing_since = True, None
                    yield message
                return
            except grpc.RpcError as error:
                if deadline is not None and time.monotonic() >= deadline - 0.01:
                    raise TimeoutError(f"the job has not ended after {timeout:g} s") from None
                self._wait_or_raise(error)
            finally:
                messages.cancel()

    def _wait_or_raise(self, error: grpc.RpcError) -> None:
        code, details = error.code(), error.details()
        if code == grpc.StatusCode.NOT_FOUND:
            raise UnknownJob(details) from None
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            raise BadInput(details) from None
        if code == grpc.StatusCode.UNAUTHENTICATED:
            raise ClusterError(
                f"{self.address} refused the token; set LEVELFLEET_TOKEN to what "
                "`levelfleet token` prints on the cluster's machine"
            ) from None
        if code not in TRANSIENT:
            raise ClusterError(details or f"the coordinator answered {code.name}") from None
        self._failing_since = self._failing_since or time.monotonic()
        patience = self._patience if self._trusted else _FIRST_CONTACT_SECONDS
        if time.monotonic() - self._failing_since > patience:
            raise ClusterError(f"cannot reach a coordinator at {self.address}: {details}") from None
        time.sleep(0.2)
        if (address := self._locate()) and address != self.address:
            self._open(address)
