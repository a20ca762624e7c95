"""The gRPC server at which a learner process takes unrolls for all of its tasks."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import grpc

from levelfleet.core.machine import machine_id
from levelfleet.core.unroll import BadUnroll, Trial, unpack_state
from levelfleet.transport.codec import (
    ActorGone,
    checked_seconds,
    decode_arrays,
    decode_unroll,
    encode_arrays,
)
from levelfleet.transport.rpc import MAX_UNROLL_BYTES, Credentials, open_server
from levelfleet.transport.shared_memory import Borrower, can_open
from levelfleet.transport.v1 import unrolls_pb2, unrolls_pb2_grpc
from levelfleet.transport.v1.unrolls_pb2 import Grant
from levelfleet.worker.learner.exchange import Exchange, Send

Warn = Callable[[str], None]
Served = tuple[Exchange, Warn]


class UnrollServer:
    def __init__(self, host: str, credentials: Credentials) -> None:
        self._servicer = _Servicer()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="unrolls", daemon=True).start()
        port = asyncio.run_coroutine_threadsafe(self._start(host, credentials), self._loop).result()
        self.address = f"{host}:{port}"

    async def _start(self, host: str, credentials: Credentials) -> int:
        self._server, port = open_server(f"{host}:0", credentials, MAX_UNROLL_BYTES)
        unrolls_pb2_grpc.add_UnrollsServicer_to_server(self._servicer, self._server)
        await self._server.start()
        return port

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._server.stop(None), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    @contextmanager
    def serving(self, task_id: int, exchange: Exchange, warn: Warn) -> Iterator[None]:
        key = (task_id, exchange.task.attempt)
        self._servicer.exchanges[key] = (exchange, warn)
        try:
            yield
        finally:
            del self._servicer.exchanges[key]


class _Servicer(unrolls_pb2_grpc.UnrollsServicer):
    def __init__(self) -> None:
        self.exchanges: dict[tuple[int, int], Served] = {}

    async def Exchange(self, request_iterator: Any, context: Any) -> None:
        if (first := await context.read()) is grpc.aio.EOF:
            return
        hello = first.hello
        exchange, warn = await self._served(hello, context)
        if hello.env_build != (ours := exchange.task.spec.env.build):
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT,
                f"the actor has {hello.env_build[:80]} but the learner has {ours}; "
                "install the same build on every node",
            )

        hand_over, borrower = _hand_over(hello, exchange), Borrower(exchange.task.spec.shards)
        loop = asyncio.get_running_loop()
        grants: asyncio.Queue[Grant] = asyncio.Queue()

        def send(grant: Grant) -> None:
            loop.call_soon_threadsafe(grants.put_nowait, grant)

        async def write_grants() -> None:
            while True:
                grant = await grants.get()
                grant.hand_over, grant.offers_inference = hand_over, bool(exchange.inference)
                grant.handed_back.extend(borrower.hand_back())
                await context.write(grant)

        writer = asyncio.create_task(write_grants())
        exchange.connect(hello.actor, send)
        try:
            while (message := await context.read()) is not grpc.aio.EOF:
                await asyncio.to_thread(_deliver, message, hello, exchange, send, borrower)
        except ActorGone:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "an unroll's memory has gone")
        except BadUnroll as error:
            message = f"refused an unroll from {hello.actor[:80]!r}: {error}"
            await asyncio.to_thread(warn, message)
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"unroll refused: {error}")
        finally:
            exchange.disconnect(hello.actor, send)
            writer.cancel()

    async def Infer(self, request_iterator: Any, context: Any) -> None:
        while (request := await context.read()) is not grpc.aio.EOF:
            exchange, _ = await self._served(request, context)
            try:
                if not exchange.inference:
                    raise BadUnroll("this learner offers no inference")
                arrays = decode_arrays(request.arrays, MAX_UNROLL_BYTES)
                found = await asyncio.wrap_future(exchange.inference.submit(arrays))
            except Exception as error:
                is_bad = isinstance(error, BadUnroll)
                code = grpc.StatusCode.INVALID_ARGUMENT if is_bad else grpc.StatusCode.ABORTED
                await context.abort(code, f"its inference raised {error!r:.500}")
            answer = unrolls_pb2.Step()
            encode_arrays(found, answer.arrays, compress=False)
            await context.write(answer)

    async def _served(self, origin: Any, context: Any) -> Served:
        if (key := (origin.task, origin.attempt)) not in self.exchanges:
            await context.abort(grpc.StatusCode.NOT_FOUND, "this learner serves no such attempt")
        return self.exchanges[key]


def _hand_over(hello: unrolls_pb2.Hello, exchange: Exchange) -> "Grant.HandOver.ValueType":
    """The first of several learners passes unrolls on as they came, to others far away."""
    if hello.machine != machine_id() or exchange.task.spec.resources.learners > 1:
        return Grant.COMPRESSED
    return Grant.SHARED if can_open(hello.probe) else Grant.RAW


def _deliver(
    message: unrolls_pb2.ActorMessage,
    hello: unrolls_pb2.Hello,
    exchange: Exchange,
    send: Send,
    borrower: Borrower,
) -> None:
    if message.HasField("trial"):
        trial = message.trial
        robustness = trial.robustness if trial.HasField("robustness") else None
        result = Trial(
            trial.raw_return, trial.solved, robustness, checked_seconds(trial.cpu_seconds)
        )
        exchange.receive_trial(send, trial.weight_version, result)
        return
    if (message.unroll.task, message.unroll.attempt) != (hello.task, hello.attempt):
        raise BadUnroll("it belongs to another attempt than its stream")
    unroll = decode_unroll(message.unroll, exchange.layout.max_bytes, borrower)
    exchange.layout.check(unroll.arrays)
    if unroll.state:  # it goes into checkpoints, and to other actors
        unpack_state(unroll.state, exchange.layout.max_state_bytes)
    wire = message.unroll.SerializeToString() if exchange.task.spec.resources.learners > 1 else b""
    exchange.receive(send, replace(unroll, wire=wire))
