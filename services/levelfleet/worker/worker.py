"""The loop that every worker runs: ask for orders, and keep a thread for each assignment."""

import gc
import logging
import os
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import grpc
import torch

from levelfleet.code.running import as_written, describe, place_of
from levelfleet.core import gpus
from levelfleet.core.errors import Interrupted, TaskError
from levelfleet.core.records import Ending
from levelfleet.core.settings import Settings
from levelfleet.policies.cuda.capture import release_memory
from levelfleet.spec.stages import TRAIN, Order
from levelfleet.transport.messages import from_message
from levelfleet.transport.rpc import TRANSIENT, Credentials, open_channel
from levelfleet.transport.v1 import workers_pb2, workers_pb2_grpc
from levelfleet.worker.memory import Sweeper
from levelfleet.worker.own_code import OwnCode
from levelfleet.worker.remote_records import Abandoned, RemoteRecords
from levelfleet.worker.watchdog import Watchdog

_log = logging.getLogger(__name__)


class Assignment:
    """One assignment. Its orders change, and it may be dropped, while its thread runs."""

    def __init__(self, orders: workers_pb2.Assignment, stub: Any, credentials: Credentials) -> None:
        self.orders = orders
        self.abandoned = False
        self.records = RemoteRecords(stub, credentials, orders, lambda: self.abandoned)
        self._on_change: Callable[[], None] = lambda: None
        self._lock = threading.Lock()

    @property
    def order(self) -> Order:
        return from_message(Order, self.orders, attempt=self.orders.attempt.number)

    def check_stop(self) -> None:
        if self.abandoned:
            raise Abandoned
        if self.orders.stop:
            raise Interrupted

    def on_change(self, callback: Callable[[], None]) -> None:
        """Calls back now, and after every change."""
        with self._lock:
            self._on_change = callback
            callback()

    def update(self, orders: workers_pb2.Assignment | None) -> None:
        with self._lock:
            self.orders, self.abandoned = orders or self.orders, orders is None
            self._on_change()


class Worker(ABC):
    address = ""
    """Where other workers reach this one, if they do."""

    def __init__(self, name: str, host: str, coordinator: str, settings: Settings) -> None:
        self.name, self.host, self.coordinator = name, host, coordinator
        self.settings, self.credentials = settings, Credentials.from_environment()
        self._sweeper = Sweeper()
        self._own_code = OwnCode(name)
        self._warming_up: threading.Thread | None = None

    @abstractmethod
    def train(self, assignment: Assignment) -> Ending | None: ...

    @abstractmethod
    def warm_up(self, env_id: str) -> None:
        """Does ahead of time what its first task would most likely have to."""

    def watch(self, assignment: Assignment) -> tuple[Watchdog, Callable[[], None]]:
        """A watchdog for this thread, and a `check_stop` that feeds it."""
        seconds = self.settings.hang_timeout

        def give_up(stack: str) -> None:
            """A thread cannot be stopped, so the process ends and is replaced."""
            assignment.records.log(
                "error", f"{self.name} has made no step for {seconds:g} s, in:\n{stack}"
            )
            os._exit(1)

        def check_stop() -> None:
            watchdog.feed()
            assignment.check_stop()

        watchdog = Watchdog(seconds, give_up)
        return watchdog, check_stop

    def work_alone(self, assignment: Assignment) -> Ending:
        if not (order := assignment.order).plan:  # one step of its training may take any time
            return order.perform(assignment.records, assignment.check_stop)
        watchdog, check_stop = self.watch(assignment)
        with closing(watchdog), watchdog.busy():
            return order.perform(assignment.records, check_stop)

    def run(self, show: Callable[[str], None]) -> None:
        """Returns once the coordinator has replaced this worker, or has long been gone."""
        stub = workers_pb2_grpc.WorkersStub(open_channel(self.coordinator, self.credentials))
        request = workers_pb2.PollRequest(
            worker=self.name, revision=-1, host=self.host, pid=os.getpid(), address=self.address
        )
        timeout = self.settings.heartbeat + self.settings.worker_timeout / 2
        assignments: dict[tuple[int, int], Assignment] = {}
        heard_at, is_cold, shown = time.monotonic(), True, ""
        while time.monotonic() - heard_at < self.settings.reconnect_timeout:
            _report_gpus(request)
            try:
                orders = stub.Poll(request, metadata=self.credentials.metadata, timeout=timeout)
            except grpc.RpcError as error:
                if error.code() not in TRANSIENT:
                    raise RuntimeError(f"the coordinator said: {error.details()}") from None
                time.sleep(0.2)
                continue
            is_left_idle = orders.revision == request.revision  # for a whole heartbeat
            if is_cold and (orders.assignments or orders.expected_env or is_left_idle):
                is_cold = False
                if not orders.assignments:
                    warm_up = partial(self.warm_up, orders.expected_env)
                    self._warming_up = threading.Thread(target=warm_up, daemon=True)
                    self._warming_up.start()
            heard_at, request.revision = time.monotonic(), orders.revision
            wanted = {(a.attempt.task, a.attempt.number): a for a in orders.assignments}
            for key in assignments.keys() - wanted.keys():
                assignments.pop(key).update(None)
            for key, order in wanted.items():
                if key in assignments:
                    assignments[key].update(order)
                else:
                    assignments[key] = Assignment(order, stub, self.credentials)
                    self._sweeper.start_task(self._serve, assignments[key])
            if shown != (shown := ", ".join(map(_label, wanted.values())) or "idle"):
                show(f"{self.name}: {shown}")
                if not wanted:
                    _log.info(shown)  # so that the log's last line is what it does now

    def _serve(self, assignment: Assignment) -> None:
        self._perform(assignment)
        if torch.cuda.is_initialized():  # other jobs share the GPU, so torch's cache is given back
            gc.collect()
            release_memory(torch.device("cuda"))

    def _perform(self, assignment: Assignment) -> None:
        orders = assignment.orders
        _log.info("%s: attempt %d", _label(orders), orders.attempt.number)
        if self._warming_up:
            self._warming_up.join()  # two threads must not import one package at once
        try:
            work = self.train if orders.stage == TRAIN else self.work_alone
            with self._own_code.serving(orders.code, assignment.records):
                ending = work(assignment)
        except Abandoned:
            return
        except Interrupted:  # before it had anything to save
            ending = Ending("stopped")
        except TaskError as error:
            ending = Ending("hopeless", str(error))
        except BaseException as error:  # an env may call sys.exit
            if assignment.abandoned:
                return
            _log.exception("%s failed", _label(orders))
            assignment.records.log("error", f"{self.name}: {as_written(traceback.format_exc())}")
            ending = Ending("failed", f"{self.name} raised {type(error).__name__}: {error}")
            if place := place_of(error):
                ending = Ending("failed", describe(error), place=place)
        if ending:
            assignment.records.end(self.name, ending)
            if "CUDA error" in ending.error:  # it has spoilt the GPU for this whole process
                os._exit(1)


def _label(orders: workers_pb2.Assignment) -> str:
    level = f" level {orders.level}" if orders.HasField("level") else ""
    return f"job {orders.job_id}{level} ({orders.stage})"


def _report_gpus(request: workers_pb2.PollRequest) -> None:
    """It makes no call to CUDA, so it neither opens a context nor breaks a capture."""
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        return
    if torch.cuda.is_initialized():
        request.gpu_bytes = torch.cuda.memory_reserved(0)
    del request.gpus[:]
    for card in gpus.offered():
        request.gpus.add(**gpus.read(card)._asdict())
