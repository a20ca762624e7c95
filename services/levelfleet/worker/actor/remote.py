"""Inference by the learner, for an actor that has no GPU, as in SEED RL (Espeholt et al., 2020)."""

import queue
from collections.abc import Sequence
from typing import Any

import numpy as np

from levelfleet.core.formats.tensors import Arrays
from levelfleet.policies.eager import Inputs
from levelfleet.transport.codec import decode_arrays, encode_arrays
from levelfleet.transport.rpc import MAX_UNROLL_BYTES, Credentials
from levelfleet.transport.v1 import unrolls_pb2


class RemoteInference:
    """An `Infer`. Its stream opens at the first step, and ends with `close`."""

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
