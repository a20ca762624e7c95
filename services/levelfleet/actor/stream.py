"""An actor's stream to a learner: one answer for each grant."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress

import grpc

from levelfleet.actor.actor import Actor
from levelfleet.errors import TaskError
from levelfleet.transport.codec import encode_unroll
from levelfleet.transport.rpc import Credentials
from levelfleet.transport.v1 import unrolls_pb2, unrolls_pb2_grpc
from levelfleet.transport.weights import UNREACHABLE, WeightSlot
from levelfleet.unroll import ShardPosition

_RETRY_SECONDS = 0.05
_GATHERING_SECONDS = 0.003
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
        busy: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """After `patience` seconds with no learner it gives up, and with no weights it warns.

        Answers are made within `busy`, and waits for the learner are outside it.
        """
        self._warn, self._patience, self._busy = warn, patience, busy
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
                call = stub.Exchange(iter(outbox.get, None), metadata=credentials.metadata)
                for grants in _gathered(call) if self._actor.batches_shards else zip(call):
                    with self._busy():
                        for answer in self._answer(grants):
                            outbox.put(answer)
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

    def _answer(self, grants: Sequence[unrolls_pb2.Grant]) -> Iterator[unrolls_pb2.ActorMessage]:
        began = time.thread_time()
        # A shard that was taken away and given back has two grants, and the later one stands.
        by_shard = {grant.shard: grant for grant in grants if not grant.trial}
        for grant in (grant for grant in grants if grant.open):
            self._actor.open(grant.shard, ShardPosition(grant.sequence, grant.state))
        self._fetch_weights(at_least=max(grant.weight_version for grant in grants))
        if any(grant.trial for grant in grants):
            fields = self._actor.try_level()._asdict()
            trial = unrolls_pb2.Trial(weight_version=self._actor.version, **fields)
            trial.cpu_seconds, began = time.thread_time() - began, time.thread_time()
            yield unrolls_pb2.ActorMessage(trial=trial)
        for played in self._actor.roll_out(list(by_shard)) if by_shard else ():
            unroll = encode_unroll(played, self._hello.task, self._hello.attempt)
            unroll.cpu_seconds, began = time.thread_time() - began, time.thread_time()
            yield unrolls_pb2.ActorMessage(unroll=unroll)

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


def _gathered(call: Iterable[unrolls_pb2.Grant]) -> Iterator[list[unrolls_pb2.Grant]]:
    """The grants that have come so far, each time that there are any."""
    inbox: queue.SimpleQueue[unrolls_pb2.Grant | Exception | None] = queue.SimpleQueue()

    def read() -> None:
        try:
            for grant in call:
                inbox.put(grant)
        except Exception as error:
            inbox.put(error)
        inbox.put(None)

    threading.Thread(target=read, name="grants", daemon=True).start()
    while True:
        grants, item = [], inbox.get()
        with suppress(queue.Empty):
            while isinstance(item, unrolls_pb2.Grant):
                grants.append(item)
                item = inbox.get(timeout=_GATHERING_SECONDS)
            if item:
                raise item
            return
        yield grants
