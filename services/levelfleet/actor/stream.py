"""An actor's stream to a learner: one answer for each grant."""

import math
import queue
import time
from collections.abc import Callable

import grpc

from levelfleet.actor.actor import Actor
from levelfleet.errors import TaskError
from levelfleet.transport.codec import encode_unroll
from levelfleet.transport.rpc import Credentials
from levelfleet.transport.v1 import unrolls_pb2, unrolls_pb2_grpc
from levelfleet.transport.weights import UNREACHABLE, WeightSlot
from levelfleet.unroll import ShardPosition

_RETRY_SECONDS = 0.05
_REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
)


class ActorStream:
    def __init__(
        self,
        actor: Actor,
        hello: unrolls_pb2.Hello,
        weights: WeightSlot,
        check_stop: Callable[[], None],
        warn: Callable[[str], None],
        patience: float,
    ) -> None:
        """After `patience` seconds with no learner it gives up, and with no weights it warns."""
        self._warn, self._patience = warn, patience
        self._actor, self._hello, self._weights = actor, hello, weights
        self._check_stop = check_stop

    def serve(self, channel: grpc.Channel, credentials: Credentials) -> None:
        """Reconnects as often as it must. Stop it through `check_stop` and close the channel."""
        stub = unrolls_pb2_grpc.UnrollsStub(channel)
        heard_at = time.monotonic()
        while True:
            self._check_stop()
            outbox: queue.SimpleQueue[unrolls_pb2.ActorMessage | None] = queue.SimpleQueue()
            outbox.put(unrolls_pb2.ActorMessage(hello=self._hello))
            try:
                for grant in stub.Exchange(iter(outbox.get, None), metadata=credentials.metadata):
                    outbox.put(self._answer(grant))
            except grpc.RpcError as error:
                if error.code() in _REFUSALS:
                    raise TaskError(
                        f"the learner turned an actor away: {error.details()}"
                    ) from None
                if "failed to connect" not in (error.details() or ""):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > self._patience:
                    raise ConnectionError(f"cannot reach the learner: {error.details()}") from None
            finally:
                outbox.put(None)
            time.sleep(_RETRY_SECONDS)

    def _answer(self, grant: unrolls_pb2.Grant) -> unrolls_pb2.ActorMessage:
        began = time.thread_time()
        if grant.open:
            self._actor.open(grant.shard, ShardPosition(grant.sequence, grant.state))
        self._fetch_weights(at_least=grant.weight_version)
        if grant.trial:
            fields = self._actor.try_level()._asdict()
            trial = unrolls_pb2.Trial(weight_version=self._actor.version, **fields)
            trial.cpu_seconds = time.thread_time() - began
            return unrolls_pb2.ActorMessage(trial=trial)
        played = self._actor.roll_out(grant.shard)
        unroll = encode_unroll(played, self._hello.task, self._hello.attempt)
        unroll.cpu_seconds = time.thread_time() - began
        return unrolls_pb2.ActorMessage(unroll=unroll)

    def _fetch_weights(self, at_least: int) -> None:
        warn_at, trouble = time.monotonic() + self._patience, "the newest are not there"
        while True:
            try:
                if self._weights.version() > self._actor.version:
                    version, weights = self._weights.get()
                    if version > self._actor.version:
                        self._actor.adopt(version, weights)
            except UNREACHABLE as error:
                trouble = str(error)
            if self._actor.version >= at_least:
                return
            if time.monotonic() > warn_at:
                self._warn(
                    f"{self._hello.actor} gets no weights from {self._weights.name}: {trouble}"
                )
                warn_at = math.inf
            self._check_stop()
            time.sleep(_RETRY_SECONDS)
