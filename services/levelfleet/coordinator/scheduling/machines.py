"""Nodes, their GPUs and their workers, and how much memory each has or holds."""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from levelfleet.coordinator.scheduling.footprints import CUDA_PROCESS_BYTES, FOOTPRINTS, Footprint
from levelfleet.core.gpus import Reading
from levelfleet.core.machine import machine_id
from levelfleet.core.memory_limits import MemoryLimits
from levelfleet.spec.training import TrainingSpec

# Actors of synchronous jobs idle while their learner learns, so two can share a core.
WORKERS_PER_CORE = {"actor": 2, "learner": 1}
WORKER_BYTES = 600e6
# The rest is for the error of estimates, and for fragments.
_USABLE_SHARE = 0.95
_LABELS = ("levelfleet/machine", "levelfleet/machine-bytes", "levelfleet/machine-free-bytes")


class Machine(NamedTuple):
    """What a node runs on, with its memory in bytes, whatever the node's own cap."""

    id: str = ""
    total: float = math.inf
    free: float = math.inf
    """When that node joined."""

    @classmethod
    def here(cls) -> "Machine":
        memory = psutil.virtual_memory()
        return cls(machine_id(), memory.total, memory.available)

    def as_labels(self) -> dict[str, str]:
        """For a Ray node to declare."""
        return dict(zip(_LABELS, map(str, self), strict=True))

    @classmethod
    def of_labels(cls, labels: Mapping[str, str]) -> "Machine":
        name, *sizes = (labels[key] for key in _LABELS)
        return cls(name, *map(float, sizes))


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    roles: tuple[str, ...]
    cpus: int
    gpus: int
    memory: float
    """Bytes that were free when it joined."""
    limits: MemoryLimits = field(default_factory=MemoryLimits)
    machine: Machine = field(default_factory=Machine)

    def capacity(self, role: str, taken: float = 0.0) -> int:
        """How many CPU workers of a role its cores allow, and its memory less `taken`."""
        if role not in self.roles:
            return 0
        per_core = sum(WORKERS_PER_CORE[each] for each in self.roles)
        cores = min(self.cpus, max((self.memory - taken) / (per_core * WORKER_BYTES), 1))
        return int(cores * WORKERS_PER_CORE[role])

    @property
    def solo_role(self) -> str:
        return "actor" if "actor" in self.roles else "learner"


@dataclass(eq=False)
class Gpu:
    node: Node
    index: int
    """Among those of its node."""
    workers: list["Worker"] = field(default_factory=list)
    reading: Reading = field(default_factory=Reading)
    """The newest. Until there is one, it takes one task at a time."""
    foreign_bytes: float = 0.0
    """What other programs hold."""

    def observe(self, reading: Reading) -> None:
        ours = sum(worker.gpu_bytes for worker in self.workers)
        self.reading = reading
        self.foreign_bytes = max(reading.total_bytes - reading.free_bytes - ours, 0)

    def footprint(self, spec: TrainingSpec, role: str) -> Footprint:
        return FOOTPRINTS[role](spec, self.reading.has_bfloat16)

    @property
    def name(self) -> str:
        return f"cuda:{self.reading.number if self.reading.total_bytes else self.index}"

    @property
    def tasks(self) -> set[int]:
        return {worker.task for worker in self.workers if worker.task is not None}

    @property
    def room(self) -> float:
        """Bytes for more tasks. What idle workers hold counts as free, since they can be ended."""
        busy = sum(max(w.need.gpu, w.gpu_bytes) for w in self.workers if w.task is not None)
        return _USABLE_SHARE * self.reading.total_bytes - self.foreign_bytes - busy


@dataclass(eq=False)
class Worker:
    """A process that serves one task at a time, so that no two tasks share a GIL or a fault."""

    name: str
    role: str
    node: Node
    gpu: Gpu | None = None
    """The only one that it sees, for life."""
    in_team: bool = False
    """It is one of several learners of an attempt, and ends with that attempt."""
    task: int | None = None
    code: str = ""
    """The hash of the snapshot that it has been given. It serves no other, nor jobs without one."""
    expected_env: str = ""
    """That of the last job with a snapshot, in this worker or in the one that it replaced."""
    need: Footprint = field(default_factory=Footprint)
    """Of its task, if it has a GPU."""
    gpu_bytes: float = 0.0
    """What it holds there, by its own account."""
    is_on_gpu: bool = False
    """It has tensors there, by its own account."""
    cores: int = 1
    """Those on which an actor steps its envs."""
    is_solo: bool = False
    """Its task keeps a core busy all by itself."""
    pid: int = 0
    """0 until the worker first calls."""
    address: str = ""
    heard_at: float = field(default_factory=time.monotonic)
    idle_since: float = field(default_factory=time.monotonic)
    revision: int = 0
    orders_changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def host_bytes(self) -> float:
        return max(self.need.host, CUDA_PROCESS_BYTES) if self.gpu else WORKER_BYTES

    def notify(self) -> None:
        self.revision += 1
        self.orders_changed.set()
