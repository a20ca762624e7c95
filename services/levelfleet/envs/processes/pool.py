"""Splits a group's slots among worker processes, where a step costs enough to pay for the hop."""

import json
import logging
import os
import socket
import statistics
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from levelfleet.code.running import current, may_import
from levelfleet.core.errors import TaskError
from levelfleet.core.masks import idle_actions
from levelfleet.envs.base import RawStep
from levelfleet.envs.processes import groups
from levelfleet.envs.processes.groups import SlotGroup
from levelfleet.spec.envs import EnvSpec

LEAST_SHARE = 400e-6
"""Seconds of each step that a worker must take over. A hop costs up to a quarter of that."""
_PROBE_STEPS, _PROBE_SECONDS = 15, 0.02
_SECONDS_TO_CLOSE = 2.0
# A worker has one core, and the idle threads of BLAS spin.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from levelfleet.envs.processes.main import main; main(int(sys.argv[1]))"
)

_log = logging.getLogger(__name__)
_only_inline: set[tuple[str, str]] = set()


class EnvProcessError(RuntimeError):
    """An env raised an exception in a worker process, or that process died."""


def open_group(kind: Any, spec: EnvSpec, seeds: Sequence[int], cores: int) -> SlotGroup:
    """`kind` is the subclass of `SlotGroup` that steps the slots, here or in each process."""
    workers, name = min(cores, len(seeds)), (spec.id, kind.origin(spec))
    if workers > 1 and name not in _only_inline:
        try:
            seconds = _step_seconds(kind, spec.without_levels())
            if (workers := min(workers, int(seconds * len(seeds) / LEAST_SHARE))) > 1:
                return SubprocessGroup(kind, spec, seeds, workers)
        except Exception as error:  # if it matters, it will come again inline
            _only_inline.add(name)
            reason = str(error).partition("\n")[0]
            _log.warning(
                "%s cannot step in other processes, and takes one core: %s", spec.id, reason
            )
    return kind(spec, seeds)


@lru_cache(maxsize=64)
def _step_seconds(kind: Any, spec: EnvSpec) -> float:
    """What a slot's step costs. It plays a spare slot, so that the real ones are untouched."""
    with closing(kind(spec, [0])) as group:
        spaces, has_ended, times = spec.spaces, True, list[float]()
        while len(times) < _PROBE_STEPS and (len(times) < 3 or sum(times) < _PROBE_SECONDS):
            if has_ended:
                frames = group.reset([0], [len(times)])
            actions, began = idle_actions(spaces, frames), time.perf_counter()
            raw = group.step(actions)
            times.append(time.perf_counter() - began)
            frames = raw.frames
            has_ended = raw.terminated[0] or bool(raw.truncated)  # one slot's, or None
    return statistics.median(times)


class _Worker:
    """A fresh interpreter, as a fork would inherit torch, CUDA and the locks of gRPC's threads."""

    def __init__(self, slots: range) -> None:
        self.slots = slots
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-uc", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,  # the worker dies when this closes
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
            self.connection = Connection(ours.detach())

    def ask(self, kind: bytes, body: bytes) -> None:
        with suppress(OSError):  # `answer` says what became of it
            self.connection.send_bytes(kind + body)

    def answer(self) -> memoryview:
        try:
            message = self.connection.recv_bytes()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_SECONDS_TO_CLOSE)
            code = self.process.returncode
            how = f"was killed by signal {-code}" if code and code < 0 else f"ended with {code}"
            raise EnvProcessError(f"env process {self.process.pid} {how}") from None
        if (status := message[:1]) != groups.DONE:
            failure = TaskError if status == groups.TASK_ERROR else EnvProcessError
            raise failure(message[1:].decode())
        return memoryview(message)[1:]


class SubprocessGroup(SlotGroup):
    def __init__(self, kind: Any, spec: EnvSpec, seeds: Sequence[int], workers: int) -> None:
        self.spaces, self._slots, self._dtype = spec.spaces, len(seeds), groups.step_dtype(spec)
        self.workers: list[_Worker] = []
        self._stop = weakref.finalize(self, _stop, self.workers)
        order: dict[str, Any] = {
            "kind": f"{kind.__module__}:{kind.__name__}",
            "spec": spec.model_dump(mode="json"),
            "origin": kind.origin(spec),
        }
        try:
            for share in np.array_split(range(len(seeds)), workers):
                self.workers.append(_Worker(range(share[0], share[-1] + 1)))
            if may_import():
                archive = snapshot.archive if (snapshot := current()) else b""
                self._ask_all(groups.CODE, [archive] * workers)
            orders = (order | {"seeds": [seeds[i] for i in each.slots]} for each in self.workers)
            self._ask_all(groups.OPEN, [json.dumps(each).encode() for each in orders])
        except BaseException:
            self.close()
            raise

    def _ask_all(self, kind: bytes, bodies: Sequence[bytes]) -> None:
        for worker, body in zip(self.workers, bodies, strict=True):
            worker.ask(kind, body)
        for worker in self.workers:
            worker.answer()

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        asked, starts = [], list(zip(slots, seeds, strict=True))
        for worker in self.workers:
            if own := [(i - worker.slots.start, seed) for i, seed in starts if i in worker.slots]:
                worker.ask(groups.RESET, np.array(own, np.int64).tobytes())
                asked.append(worker)
        frames = np.frombuffer(b"".join(each.answer() for each in asked), self.spaces.frame_dtype)
        return frames.reshape(len(slots), *self.spaces.packed_shape)

    def start_step(self, actions: np.ndarray) -> None:
        rows = np.asarray(actions, groups.action_dtype(self.spaces)).reshape(self._slots, -1)
        for worker in self.workers:
            worker.ask(groups.STEP, rows[worker.slots.start : worker.slots.stop].tobytes())

    def step(self, actions: np.ndarray) -> RawStep:
        rows = np.frombuffer(b"".join(each.answer() for each in self.workers), self._dtype)
        return RawStep(**{name: rows[name].copy() for name in self._dtype.names or ()})

    def close(self) -> None:
        self._stop()


def _stop(workers: list[_Worker]) -> None:
    """Gives the envs a moment to close, as they may hold files or programs of their own."""
    for worker in workers:
        worker.connection.close()
    deadline = time.monotonic() + _SECONDS_TO_CLOSE
    for worker in workers:
        with worker.process as process:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
