"""Data-parallel learners, through torch.distributed: NCCL between GPUs, gloo otherwise.

The first learner leads. It takes the unrolls and passes them on, still compressed. Then all make
the same update, each with a share of every minibatch, so their weights never need to be sent.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta
from itertools import chain
from typing import Any, NoReturn

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from levelfleet.core.formats.tensors import Arrays, TensorFormat, prefixed, under
from levelfleet.core.unroll import Unroll
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task
from levelfleet.transport.codec import decode_unroll
from levelfleet.transport.v1 import unrolls_pb2

_MESSAGE = TensorFormat("update", 1)
# A leader may wait long for its actors. It is the coordinator that notices a lost learner.
_NO_TIMEOUT = timedelta(days=20)


class DistributedGroup:
    """One learner's end of the `ProcessGroup`. Making it waits for all the others."""

    def __init__(
        self,
        rendezvous: dist.Store,
        rank: int,
        size: int,
        *,
        host: str,
        check_stop: Callable[[], None],
        patience: float,
    ) -> None:
        """After an exchange fails, the coordinator has `patience` seconds to say stop."""
        self.rank, self.size = rank, size
        self._check_stop, self._patience = check_stop, patience
        self._rendezvous = rendezvous
        self._nccl: Any = None
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == host for address in addresses):
                # Left alone, NCCL listens on any interface but loopback.
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=host)], _NO_TIMEOUT
        with self._awaiting_orders_on_failure():
            self._gloo = gloo(dist.PrefixStore("gloo", rendezvous), rank, size, options)

    def all_reduce(self, tensor: Tensor) -> None:
        if tensor.is_cpu:
            return self._finish(self._gloo.allreduce([tensor]))
        with self._awaiting_orders_on_failure():
            if self._nccl is None:
                store = dist.PrefixStore("nccl", self._rendezvous)
                nccl: Any = dist.ProcessGroupNCCL
                self._nccl = nccl(store, self.rank, self.size, nccl.Options())
            self._nccl.allreduce([tensor]).wait()  # orders the streams; the host goes on

    def broadcast(self, data: bytes = b"") -> bytes:
        """The leader's data."""
        length = torch.tensor([len(data)])
        self._finish(self._gloo.broadcast(length, 0))
        buffer = bytearray(data or int(length))
        self._finish(self._gloo.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0))
        return data or bytes(buffer)

    def _finish(self, work: Any) -> None:
        done = threading.Event()
        work.get_future().add_done_callback(lambda future: done.set())
        while not done.wait(0.1):
            self._check_stop()
        with self._awaiting_orders_on_failure():
            work.wait()

    @contextmanager
    def _awaiting_orders_on_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            deadline = time.monotonic() + self._patience
            while time.monotonic() < deadline:
                self._check_stop()
                time.sleep(0.05)
            raise ConnectionError(f"cannot reach the other learners: {error}") from None


class TeamTrainer(Trainer):
    def __init__(self, task: Task, *arguments: Any, team: DistributedGroup, **options: Any) -> None:
        super().__init__(task, *arguments, group=team, **options)
        self._group, self._has_shared_state = team, False

    def learn(self, unrolls: Sequence[Unroll], updates: int, progress: float) -> dict[str, float]:
        packed = {str(i): np.frombuffer(unroll.wire, np.uint8) for i, unroll in enumerate(unrolls)}
        state = {} if self._has_shared_state else self.agent.state()
        arrays = prefixed("unrolls", packed) | prefixed("agent", state)
        self._group.broadcast(_MESSAGE.dumps({"updates": updates, "progress": progress}, arrays))
        if state and (chunks := self.agent.experience()) is not None:
            for chunk in chain(chunks, [{}]):
                self._group.broadcast(_MESSAGE.dumps({}, chunk))
        self._has_shared_state = True
        return super().learn(unrolls, updates, progress)

    def follow(self) -> NoReturn:
        """Makes the leader's updates, until `check_stop` raises."""
        max_bytes = self._task.layout.max_bytes

        def decode(wire: np.ndarray) -> Unroll:
            return decode_unroll(unrolls_pb2.Unroll.FromString(wire.tobytes()), max_bytes)

        with closing(self), ThreadPoolExecutor(thread_name_prefix="decode") as pool:
            while True:
                header, arrays = _MESSAGE.loads(self._group.broadcast())
                if state := under("agent", arrays):
                    self.agent.load_state(state)
                    if self.agent.experience() is not None:
                        self.agent.load_experience(self._leaders_experience())
                packed = under("unrolls", arrays)
                unrolls = list(pool.map(decode, (packed[str(i)] for i in range(len(packed)))))
                super().learn(unrolls, header["updates"], header["progress"])

    def _leaders_experience(self) -> Iterator[Arrays]:
        while chunk := _MESSAGE.loads(self._group.broadcast())[1]:
            yield chunk
