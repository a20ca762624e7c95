"""The workers: which exist, where there is room for more, and which have gone silent."""

import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Protocol

from levelfleet.coordinator.scheduling.footprints import CONTEXT_BYTES, Footprint
from levelfleet.coordinator.scheduling.machines import Gpu, Node, Worker
from levelfleet.coordinator.scheduling.shared_machines import budget, by_machine, deal_workers
from levelfleet.core.gpus import Reading
from levelfleet.core.settings import Settings
from levelfleet.spec.base import JobSpec
from levelfleet.transport.v1.workers_pb2 import PollRequest

ROLES = ("actor", "learner")
_GPU_IDLE_SECONDS = 60.0
# Time enough for a script to submit its next job, which may have the same code.
_SNAPSHOT_IDLE_SECONDS = 2.0


def role_resource(role: str) -> str:
    """The custom Ray resource by which a node offers to host workers of a role."""
    return f"levelfleet_{role}"


class Fleet(Protocol):
    """Starts and ends worker processes."""

    def spawn(self, worker: Worker, on_exit: Callable[[str], None]) -> None: ...

    def reserve(self, team: Sequence[Worker]) -> None:
        """Holds room for all of a team at once, before they are spawned."""

    def kill(self, worker: Worker) -> None: ...


class Pool:
    """Workers are started when a task needs them, and then stay warm."""

    def __init__(
        self, fleet: Fleet, settings: Settings, on_loss: Callable[[Worker, str], None]
    ) -> None:
        self._fleet, self._settings, self._on_loss = fleet, settings, on_loss
        self.nodes: list[Node] = []
        self.workers: dict[str, Worker] = {}
        self._gpus: dict[Node, list[Gpu]] = {}
        self._neighbours: dict[Node, tuple[Node, ...]] = {}
        """All on each node's machine, with itself."""
        self.doubtful: set[Node] = set()
        """Nodes that have not been heard from since one of their workers fell silent."""
        self.specs: dict[int, JobSpec] = {}
        """Of the tasks that are running, or about to."""
        self.losses: Counter[str] = Counter()
        """By role."""
        self._numbers = {role: count(1) for role in ROLES}
        # A worker of an earlier coordinator must not pass for one of ours.
        self._suffix = secrets.token_hex(2)

    def cores(self, role: str, among: Sequence[Node] | None = None) -> int:
        nodes = self.nodes if among is None else among
        return sum(min(node.cpus, self._capacity(node, role)) for node in nodes)

    def memory_left(self, node: Node, workers: Sequence[Worker]) -> float:
        """Bytes beside these workers, within both the node's memory and its machine's."""
        near = self._neighbours[node]
        return min(
            node.memory - sum(worker.host_bytes for worker in workers if worker.node == node),
            budget(near) - sum(worker.host_bytes for worker in workers if worker.node in near),
        )

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes if "learner" in node.roles)

    def gpus_of(self, nodes: Sequence[Node]) -> list[Gpu]:
        return [gpu for node in nodes for gpu in self._gpus.get(node, ())]

    def room(self, role: str, among: Sequence[Node]) -> int:
        """How many more tasks the CPU workers of a role could serve, started or not."""
        warm = sum(w.task is None and w.node in among for w in self._on_cpu(role))
        return warm + sum(self._vacancies(node, role) for node in among)

    def with_spare_cores(self, among: Sequence[Node]) -> dict[Node, int]:
        """Nodes with fewer solo tasks than cores, and the number of those on each."""
        solos = Counter(worker.node for worker in self.workers.values() if worker.is_solo)
        return {node: solos[node] for node in among if solos[node] < node.cpus}

    def free_for_solo(self, among: Sequence[Node]) -> dict[Node, int]:
        spare = self.with_spare_cores(among).items()
        return {node: count for node, count in spare if self.room(node.solo_role, [node])}

    def take_solo(self, task_id: int, among: Sequence[Node]) -> Worker:
        free = self.free_for_solo(among)
        node = min(free, key=lambda node: (node in self.doubtful, free[node] / node.cpus))
        worker = self.take(task_id, node.solo_role, [node])
        worker.is_solo = True
        return worker

    def take(self, task_id: int, role: str, among: Sequence[Node]) -> Worker:
        """A CPU worker on the least busy node; a warm one, if that node has it."""
        busy = Counter(worker.node for worker in self._on_cpu(role) if worker.task is not None)

        def load(node: Node) -> float:
            return math.inf if node in self.doubtful else busy[node] / node.cpus

        warm = (w for w in self._on_cpu(role) if w.task is None and w.node in among)
        choices: list[tuple[float, int, Worker | Node]] = [
            *((load(worker.node), self._delay(worker, task_id), worker) for worker in warm),
            *((load(node), 2, node) for node in among if self._vacancies(node, role)),
        ]
        best = min(choices, key=lambda choice: choice[:2])[2]
        return self._assign(best if isinstance(best, Worker) else self._spawn(best, role), task_id)

    def take_on(self, gpu: Gpu, task_id: int, role: str, need: Footprint) -> Worker:
        idle = (worker for worker in gpu.workers if worker.role == role and worker.task is None)
        best = min(idle, key=lambda worker: self._delay(worker, task_id), default=None)
        worker = self._assign(best or self._spawn(gpu, role), task_id)
        worker.need = need
        return worker

    def _code_of(self, task_id: int) -> str:
        return code.hash if (spec := self.specs.get(task_id)) and (code := spec.code) else ""

    def _delay(self, worker: Worker, task_id: int) -> int:
        """Ranks idle workers for a task. One that must be started anew would rank 2."""
        if worker.code:
            return -1 if worker.code == self._code_of(task_id) else 3
        return not worker.pid

    def _assign(self, worker: Worker, task_id: int) -> Worker:
        if worker.code not in ("", code := self._code_of(task_id)):
            worker = self._replace(worker)
        worker.task, worker.code = task_id, code
        worker.expected_env = self.specs[task_id].env_id if code else ""
        worker.notify()
        return worker

    def _replace(self, worker: Worker) -> Worker:
        self._retire(worker)
        fresh = self._spawn(worker.gpu or worker.node, worker.role)
        fresh.expected_env = worker.expected_env
        return fresh

    def refresh(self, is_wanted: Callable[[str], bool]) -> None:
        """Replaces workers whose snapshot no job needs, so that the next edit finds warm ones."""
        due = time.monotonic() - _SNAPSHOT_IDLE_SECONDS
        for worker in list(self.workers.values()):
            is_idle = worker.task is None and worker.idle_since < due
            if worker.code and is_idle and not is_wanted(worker.code):
                self._replace(worker)

    def seats(self, gpu: bool, among: Sequence[Node], in_all: bool = False) -> list[Node | Gpu]:
        """A place for each learner of a team that could start now, or that ever could.

        A team goes at the pace of its slowest member, so it has its GPUs to itself.
        """

        def places(node: Node) -> Sequence[Node | Gpu]:
            if gpu:
                return [each for each in self._gpus[node] if in_all or not each.tasks]
            if in_all:
                return [node] * self._capacity(node, "learner")
            return [node] * self.room("learner", [node])

        found = {node: places(node) for node in among if "learner" in node.roles}
        ranked = sorted(found, key=lambda node: (node in self.doubtful, -len(found[node])))
        if gpu:  # GPUs of one node talk fastest
            return [place for node in ranked for place in found[node]]
        turns = [(turn, node) for node in ranked for turn in range(len(found[node]))]
        return [node for _, node in sorted(turns, key=lambda s: (s[1] in self.doubtful, s[0]))]

    def take_team(self, task_id: int, seats: Sequence[Node | Gpu]) -> list[Worker]:
        """Fresh learners, since a process group cannot be trusted once a member is lost."""
        team = []
        for seat in seats:
            if isinstance(seat, Gpu) or not self._vacancies(seat, "learner"):
                learners = (w for w in self.workers.values() if w.role == "learner")
                idle = [w for w in learners if w.task is None and (w.gpu or w.node) == seat]
                for worker in idle[:1]:
                    self._retire(worker)
            worker = self._enrol(seat, "learner")
            worker.in_team, worker.task = True, task_id
            team.append(worker)
        self._fleet.reserve(team)
        for worker in team:
            self._launch(worker)
        return team

    def release(self, worker: Worker) -> None:
        worker.task, worker.need, worker.is_solo = None, Footprint(), False
        worker.idle_since = time.monotonic()
        worker.notify()
        if worker.in_team or self._is_surplus(worker):
            self._retire(worker)

    def trim(self) -> None:
        """Ends idle workers whose memory GPU tasks need, and long idle ones but a pair a GPU."""
        for node, gpus in self._gpus.items():
            for gpu in gpus:
                self._trim_gpu(gpu)
            if any(gpu.tasks for gpu in gpus):
                self._trim_memory(node)
            elif not any(gpu.workers for gpu in gpus):
                for gpu in gpus:  # no worker is left to tell when another program lets go
                    gpu.foreign_bytes = 0

    def _trim_memory(self, node: Node) -> None:
        workers = [w for w in self.workers.values() if w.node in self._neighbours[node]]
        left = self.memory_left(node, workers)
        for worker in sorted(workers, key=lambda worker: (worker.node != node, worker.idle_since)):
            if left < 0 and worker.task is None:
                others = [other for other in workers if other is not worker]
                if (more := self.memory_left(node, others)) > left:  # a neighbour's may not help
                    workers, left = others, more
                    self._retire(worker)

    def _trim_gpu(self, gpu: Gpu) -> None:
        idle = [worker for worker in gpu.workers if worker.task is None]
        excess = sum(worker.gpu_bytes for worker in idle) - gpu.room if gpu.tasks else 0
        for worker in reversed(idle):
            is_spare = sum(other.role == worker.role for other in gpu.workers) > 1
            is_stale = time.monotonic() - worker.idle_since > _GPU_IDLE_SECONDS
            shuts_out = gpu.reading.is_exclusive and worker.role == "actor"
            if (excess > 0 and worker.gpu_bytes) or (is_spare and is_stale) or shuts_out:
                excess -= worker.gpu_bytes
                self._retire(worker)

    def set_nodes(self, nodes: list[Node]) -> None:
        known, self.nodes = set(self.nodes), nodes
        self._gpus = {n: self._gpus.get(n) or [Gpu(n, i) for i in range(n.gpus)] for n in nodes}
        self._neighbours = {node: near for near in by_machine(nodes) for node in near}
        self.doubtful &= set(nodes)
        for worker in list(self.workers.values()):
            if worker.node not in nodes:
                self.lose(worker, "went with its node")
        for worker in list(self.workers.values()) if known != set(nodes) else ():
            if worker.task is None and self._is_surplus(worker):
                self._retire(worker)
        for node in (node for node in nodes if node not in known):
            self._warm_up(node)

    def hear(self, worker: Worker, report: PollRequest) -> None:
        worker.heard_at = time.monotonic()
        self.doubtful.discard(worker.node)
        if report.HasField("gpu_bytes"):
            worker.gpu_bytes = CONTEXT_BYTES + report.gpu_bytes
            worker.is_on_gpu = report.gpu_bytes > 0
        for gpu, reading in zip(self.gpus_of([worker.node]), report.gpus, strict=False):
            gpu.observe(Reading(*(getattr(reading, name) for name in Reading._fields)))

    def drop_silent(self) -> None:
        for worker in list(self.workers.values()):
            silence = time.monotonic() - worker.heard_at
            if worker.pid and silence > self._settings.worker_timeout:
                self.doubtful.add(worker.node)
                self.lose(worker, f"was silent for {silence:.0f} s")
            elif silence > self._settings.start_timeout:
                self.lose(worker, f"did not start within {silence:.0f} s")
            else:
                continue
            is_empty = all(other.node != worker.node for other in self.workers.values())
            if is_empty and worker.node in self.doubtful:
                self._warm_up(worker.node)  # only a worker can show that its node is back

    def excuse_silence(self) -> None:
        for worker in self.workers.values():
            worker.heard_at = time.monotonic()

    def lose(self, worker: Worker, reason: str) -> None:
        if worker.name in self.workers:
            self._retire(worker)
            self.losses[worker.role] += 1
            self._on_loss(worker, f"{worker.name} on {worker.node.host} {reason}")

    def _retire(self, worker: Worker) -> None:
        if self.workers.pop(worker.name, None):
            if worker.gpu:
                worker.gpu.workers.remove(worker)
            self._fleet.kill(worker)

    def _warm_up(self, node: Node) -> None:
        """Starts the workers that a default job would take."""
        actors = 1 if node.gpus else min(node.cpus, self._capacity(node, "actor"), 4)
        for role, wanted in (("learner", 1), ("actor", actors)):
            for _ in range(wanted if role in node.roles else 0):
                self._spawn(self._gpus[node][0] if node.gpus else node, role)

    def _spawn(self, place: Node | Gpu, role: str) -> Worker:
        return self._launch(self._enrol(place, role))

    def _enrol(self, place: Node | Gpu, role: str) -> Worker:
        name = f"{role}-{next(self._numbers[role])}-{self._suffix}"
        if isinstance(place, Gpu):
            place.workers.append(worker := Worker(name, role, place.node, place))
        else:
            worker = Worker(name, role, place)
        self.workers[name] = worker
        return worker

    def _launch(self, worker: Worker) -> Worker:
        self._fleet.spawn(worker, lambda reason: self.lose(worker, reason))
        return worker

    def _on_cpu(self, role: str) -> Iterator[Worker]:
        return (w for w in self.workers.values() if w.role == role and not w.gpu)

    def _vacancies(self, node: Node, role: str) -> int:
        gpus = self.gpus_of(self._neighbours[node])
        on_gpus = [worker for gpu in gpus for worker in gpu.workers if worker.task is not None]
        return max(self._capacity(node, role, on_gpus) - self._count(node, role), 0)

    def _capacity(self, node: Node, role: str, beside: Sequence[Worker] = ()) -> int:
        """How many CPU workers of a role it may have."""
        own = node.capacity(role, sum(w.host_bytes for w in beside if w.node == node))
        if len(near := self._neighbours.get(node, ())) < 2:
            return own
        return min(own, deal_workers(near, sum(w.host_bytes for w in beside))[node, role])

    def _is_surplus(self, worker: Worker) -> bool:
        """A node that has joined on the same machine needs its memory."""
        node, role = worker.node, worker.role
        return not worker.gpu and self._count(node, role) > self._capacity(node, role)

    def _count(self, node: Node, role: str) -> int:
        return sum(worker.node.id == node.id for worker in self._on_cpu(role))
