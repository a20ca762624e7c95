"""The gRPC server at which a learner process takes unrolls for all of its tasks."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import grpc

from levelfleet.learner.exchange import Exchange, Send
from levelfleet.transport.codec import checked_seconds, decode_unroll
from levelfleet.transport.rpc import MAX_UNROLL_BYTES, Credentials, open_server
from levelfleet.transport.v1 import unrolls_pb2, unrolls_pb2_grpc
from levelfleet.unroll import BadUnroll, Trial, digests_of, unpack_state
from levelfleet.versions import env_build

Warn = Callable[[str], None]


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
        self.exchanges: dict[tuple[int, int], tuple[Exchange, Warn]] = {}

    async def Exchange(self, request_iterator: Any, context: Any) -> None:
        if (first := await context.read()) is grpc.aio.EOF:
            return
        hello = first.hello
        if (served := self.exchanges.get((hello.task, hello.attempt))) is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "this learner serves no such attempt")
            return
        exchange, warn = served
        if hello.env_build != (ours := env_build(exchange.task.spec.env.family)):
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT,
                f"the actor has {hello.env_build[:80]} but the learner has {ours}; "
                "install the same build on every node",
            )

        loop = asyncio.get_running_loop()
        grants: asyncio.Queue[unrolls_pb2.Grant] = asyncio.Queue()

        def send(grant: unrolls_pb2.Grant) -> None:
            loop.call_soon_threadsafe(grants.put_nowait, grant)

        async def write_grants() -> None:
            while True:
                await context.write(await grants.get())

        writer = asyncio.create_task(write_grants())
        exchange.connect(hello.actor, send)
        try:
            while (message := await context.read()) is not grpc.aio.EOF:
                await asyncio.to_thread(_deliver, message, hello, exchange, send)
        except BadUnroll as error:
            message = f"refused an unroll from {hello.actor[:80]!r}: {error}"
            await asyncio.to_thread(warn, message)
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"unroll refused: {error}")
        finally:
            exchange.disconnect(hello.actor, send)
            writer.cancel()


def _deliver(
    message: unrolls_pb2.ActorMessage, hello: unrolls_pb2.Hello, exchange: Exchange, send: Send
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
    unroll = decode_unroll(message.unroll, exchange.layout.max_bytes)
    exchange.layout.check(unroll.arrays)
    if unroll.state:  # it goes into checkpoints, and to other actors
        unpack_state(unroll.state, exchange.layout.max_state_bytes)
    wire = message.unroll.SerializeToString() if exchange.task.spec.resources.learners > 1 else b""
    exchange.receive(send, replace(unroll, digests=digests_of(unroll.arrays["frames"]), wire=wire))
