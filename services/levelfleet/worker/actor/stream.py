"""An actor's streams to a learner: one answer for each grant, and inference by the learner."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any

import grpc
import numpy as np

from levelfleet.core.errors import TaskError
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.machine import machine_id
from levelfleet.core.unroll import ShardPosition
from levelfleet.policies.inference import Inputs
from levelfleet.training.actor.actor import Actor
from levelfleet.transport.codec import decode_arrays, encode_arrays, encode_unroll
from levelfleet.transport.rpc import MAX_UNROLL_BYTES, Credentials
from levelfleet.transport.shared_memory import Lender
from levelfleet.transport.v1 import unrolls_pb2, unrolls_pb2_grpc
from levelfleet.transport.v1.unrolls_pb2 import ActorMessage, Grant
from levelfleet.transport.weights import UNREACHABLE, WeightSlot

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
            try:
                self._exchange(stub, credentials)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.ABORTED:  # another attempt may do better
                    raise RuntimeError(f"the learner failed: {error.details()}") from None
                if error.code() in _REFUSALS:
                    raise TaskError(
                        f"the learner turned an actor away: {error.details()}"
                    ) from None
                if "failed to connect" not in (error.details() or ""):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > self._patience:
                    raise ConnectionError(f"cannot reach the learner: {error.details()}") from None
            time.sleep(_RETRY_SECONDS)

    def _exchange(self, stub: unrolls_pb2_grpc.UnrollsStub, credentials: Credentials) -> None:
        # The learner may still be reading what an earlier stream lent it, so each has its own.
        lender = Lender(self._actor.task.spec.shards)
        hello = unrolls_pb2.Hello(machine=machine_id(), probe=lender.probe)
        hello.MergeFrom(self._hello)
        outbox: queue.SimpleQueue[ActorMessage | None] = queue.SimpleQueue()
        outbox.put(ActorMessage(hello=hello))
        try:
            call = stub.Exchange(iter(outbox.get, None), metadata=credentials.metadata)
            with closing(RemoteInference(stub, credentials, hello)) as remote:
                for grants in _gathered(call):
                    self._actor.remote = remote if grants[0].offers_inference else None
                    with self._busy():
                        for answer in self._answer(grants, lender):
                            outbox.put(answer)
        finally:
            outbox.put(None)

    def _answer(self, grants: Sequence[Grant], lender: Lender) -> Iterator[ActorMessage]:
        # This process serves one task at a time, and its envs may have threads of their own.
        began, actor, hello = time.process_time(), self._actor, self._hello
        # A shard that was taken away and given back has two grants, and the later one stands.
        by_shard = {grant.shard: grant for grant in grants if not grant.trial}
        for grant in grants:
            lender.take_back(grant.handed_back)
            if grant.open:
                actor.open(grant.shard, ShardPosition(grant.sequence, grant.state))
        self._fetch_weights(at_least=max(grant.weight_version for grant in grants))
        if any(grant.trial for grant in grants):
            trial = unrolls_pb2.Trial(weight_version=actor.version, **actor.try_level()._asdict())
            trial.cpu_seconds, began = time.process_time() - began, time.process_time()
            yield ActorMessage(trial=trial)
        hand_over = grants[0].hand_over
        allocate = lender.allocate if hand_over == Grant.SHARED else np.empty
        for played in actor.roll_out(list(by_shard), allocate):
            compress = hand_over == Grant.COMPRESSED
            unroll = encode_unroll(played, hello.task, hello.attempt, compress, lender)
            unroll.cpu_seconds, began = time.process_time() - began, time.process_time()
            yield ActorMessage(unroll=unroll)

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


class RemoteInference:
    """An `Infer` for an actor that has no GPU, as in SEED RL (Espeholt et al., 2020).

    Its stream opens at the first step, and ends with `close`.
    """

    def __init__(self, stub: Any, credentials: Credentials, hello: unrolls_pb2.Hello) -> None:
        self._stub, self._credentials, self._hello = stub, credentials, hello
        self._outbox: queue.SimpleQueue[unrolls_pb2.Step | None] = queue.SimpleQueue()
        self._call: Any = None

    def __call__(self, parts: Sequence[Inputs]) -> Arrays:
        if self._call is None:
            requests = iter(self._outbox.get, None)
            self._call = self._stub.Infer(requests, metadata=self._credentials.metadata)
        request = unrolls_pb2.Step(task=self._hello.task, attempt=self._hello.attempt)
        merged = Inputs(*map(np.concatenate, zip(*parts, strict=True)))
        # Compressing a step's frames takes longer than sending them over any network worth using.
        encode_arrays(merged._asdict(), request.arrays, compress=False)
        self._outbox.put(request)
        return decode_arrays(next(self._call).arrays, MAX_UNROLL_BYTES)

    def close(self) -> None:
        self._outbox.put(None)


def _gathered(call: Iterable[Grant]) -> Iterator[list[Grant]]:
    """The grants that have come so far, with those that the learner says will follow them."""
    inbox: queue.SimpleQueue[Grant | Exception | None] = queue.SimpleQueue()

    def read() -> None:
        try:
            for grant in call:
                inbox.put(grant)
        except Exception as error:
            inbox.put(error)
        inbox.put(None)

    threading.Thread(target=read, name="grants", daemon=True).start()
    grants = []
    while isinstance(item := inbox.get(), Grant):
        grants.append(item)
        if not item.has_more and inbox.empty():
            yield grants
            grants = []
    if item:
        raise item
