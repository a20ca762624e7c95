"""The workers: which exist, where there is room for more, and which have gone silent."""

import asyncio
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from levelfleet.settings import Settings

ROLES = ("actor", "learner")
# Actors of synchronous jobs idle while their learner learns, so two can share a core.
_WORKERS_PER_CORE = {"actor": 2, "learner": 1}
_WORKER_BYTES = 600e6
_TASKS_PER_GPU = 4


def role_resource(role: str) -> str:
    """The custom Ray resource by which a node offers to host workers of a role."""
    return f"levelfleet_{role}"


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    roles: tuple[str, ...]
    cpus: int
    gpus: int
    memory: float
    """Bytes."""

    def capacity(self, role: str) -> int:
        """How many CPU workers of a role its cores and its memory allow."""
        if role not in self.roles:
            return 0
        per_core = sum(_WORKERS_PER_CORE[each] for each in self.roles)
        cores = min(self.cpus, max(self.memory / (per_core * _WORKER_BYTES), 1))
        return int(cores * _WORKERS_PER_CORE[role])

    @property
    def search_role(self) -> str:
        return "actor" if "actor" in self.roles else "learner"


@dataclass(eq=False)
class Worker:
    """A process that serves one task at a time, or a few where it has a GPU."""

    name: str
    role: str
    node: Node
    has_gpu: bool = False
    in_team: bool = False
    """It is one of several learners of an attempt, and ends with that attempt."""
    tasks: set[int] = field(default_factory=set)
    is_searching: bool = False
    """Its task keeps a core busy all by itself."""
    pid: int = 0
    """0 until the worker first calls."""
    address: str = ""
    heard_at: float = field(default_factory=time.monotonic)
    revision: int = 0
    orders_changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def room(self) -> int:
        return (_TASKS_PER_GPU if self.has_gpu and not self.in_team else 1) - len(self.tasks)

    def notify(self) -> None:
        self.revision += 1
        self.orders_changed.set()


_Choice = tuple[tuple[float, int, int], Worker | Node]
"""Ranks by busy node, then shared worker, then cold start."""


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
        self._doubtful: set[Node] = set()
        """Nodes that have not been heard from since one of their workers fell silent."""
        self.losses: Counter[str] = Counter()
        """By role."""
        self._numbers = {role: count(1) for role in ROLES}
        # A worker of an earlier coordinator must not pass for one of ours.
        self._suffix = secrets.token_hex(2)

    def cores(self, role: str, among: Sequence[Node] | None = None) -> int:
        return sum(min(n.cpus, n.capacity(role)) for n in (self.nodes if among is None else among))

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes if "learner" in node.roles)

    def room(self, role: str, gpu: bool, among: Sequence[Node]) -> int:
        """How many more tasks the workers of this kind could serve, started or not."""
        unstarted = sum(self._vacancies(node, role, gpu) for node in among)
        warm = sum(worker.room for worker in self._of_kind(role, gpu) if worker.node in among)
        return warm + unstarted * (_TASKS_PER_GPU if gpu else 1)

    def with_spare_cores(self, among: Sequence[Node]) -> dict[Node, int]:
        """Nodes with fewer searches than cores, and the number of searches on each."""
        searches = Counter(worker.node for worker in self.workers.values() if worker.is_searching)
        return {node: searches[node] for node in among if searches[node] < node.cpus}

    def free_to_search(self, among: Sequence[Node]) -> dict[Node, int]:
        spare = self.with_spare_cores(among).items()
        return {node: count for node, count in spare if self.room(node.search_role, False, [node])}

    def take_to_search(self, task_id: int, among: Sequence[Node]) -> Worker:
        free = self.free_to_search(among)
        node = min(free, key=lambda node: (node in self._doubtful, free[node] / node.cpus))
        worker = self.take(task_id, node.search_role, False, [node])
        worker.is_searching = True
        return worker

    def take(self, task_id: int, role: str, gpu: bool, among: Sequence[Node]) -> Worker:
        """A worker with room on the least busy node; a warm one, if that node has it."""
        best = min(self._choices(role, gpu, among), key=lambda choice: choice[0])[1]
        worker = best if isinstance(best, Worker) else self._spawn(best, role, gpu)
        worker.tasks.add(task_id)
        worker.notify()
        return worker

    def seats(self, gpu: bool, among: Sequence[Node], in_all: bool = False) -> list[Node]:
        """A node for each learner of a team that could start now, or that ever could."""

        def count(node: Node) -> int:
            learners = (w for w in self._of_kind("learner", gpu) if w.node == node)
            return self._vacancies(node, "learner", gpu) + sum(
                in_all or not worker.tasks for worker in learners
            )

        ranked = sorted(among, key=lambda node: (node in self._doubtful, -count(node)))
        if gpu:  # GPUs of one node talk fastest
            return [node for node in ranked for _ in range(count(node))]
        turns = [(turn, node) for node in ranked for turn in range(count(node))]
        return [node for _, node in sorted(turns, key=lambda s: (s[1] in self._doubtful, s[0]))]

    def take_team(self, task_id: int, gpu: bool, seats: Sequence[Node]) -> list[Worker]:
        """Fresh learners, since a process group cannot be trusted once a member is lost."""
        team = []
        for node in seats:
            if not self._vacancies(node, "learner", gpu):
                learners = self._of_kind("learner", gpu)
                self._retire(next(w for w in learners if w.node == node and not w.tasks))
            worker = self._enrol(node, "learner", gpu)
            worker.in_team, worker.tasks = True, {task_id}
            team.append(worker)
        self._fleet.reserve(team)
        for worker in team:
            self._launch(worker)
        return team

    def _choices(self, role: str, gpu: bool, nodes: Sequence[Node]) -> list[_Choice]:

        def load(node: Node) -> float:
            busy = sum(len(w.tasks) for w in self._of_kind(role, gpu) if w.node.id == node.id)
            return math.inf if node in self._doubtful else busy / (node.gpus if gpu else node.cpus)

        warm = (w for w in self._of_kind(role, gpu) if w.room and w.node in nodes)
        choices: list[_Choice] = [((load(w.node), len(w.tasks), not w.pid), w) for w in warm]
        return choices + [((load(n), 0, 2), n) for n in nodes if self._vacancies(n, role, gpu)]

    def release(self, task_id: int, worker: Worker) -> None:
        worker.tasks.discard(task_id)
        worker.is_searching = False
        worker.notify()
        if worker.in_team:
            self._retire(worker)

    def set_nodes(self, nodes: list[Node]) -> None:
        known = {node.id for node in self.nodes}
        self.nodes = nodes
        self._doubtful &= set(nodes)
        for worker in list(self.workers.values()):
            if worker.node not in nodes:
                self.lose(worker, "went with its node")
        for node in (node for node in nodes if node.id not in known):
            self._warm_up(node)

    def hear(self, worker: Worker) -> None:
        worker.heard_at = time.monotonic()
        self._doubtful.discard(worker.node)

    def drop_silent(self) -> None:
        for worker in list(self.workers.values()):
            silence = time.monotonic() - worker.heard_at
            if worker.pid and silence > self._settings.worker_timeout:
                self._doubtful.add(worker.node)
                self.lose(worker, f"was silent for {silence:.0f} s")
            elif silence > self._settings.start_timeout:
                self.lose(worker, f"did not start within {silence:.0f} s")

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
            self._fleet.kill(worker)

    def _warm_up(self, node: Node) -> None:
        for role, wanted in (("learner", 1), ("actor", min(node.cpus, node.capacity("actor"), 4))):
            for _ in range(wanted if role in node.roles else 0):
                self._spawn(node, role, gpu=role == "learner" and node.gpus > 0)

    def _spawn(self, node: Node, role: str, gpu: bool) -> Worker:
        return self._launch(self._enrol(node, role, gpu))

    def _enrol(self, node: Node, role: str, gpu: bool) -> Worker:
        worker = Worker(f"{role}-{next(self._numbers[role])}-{self._suffix}", role, node, gpu)
        self.workers[worker.name] = worker
        return worker

    def _launch(self, worker: Worker) -> Worker:
        self._fleet.spawn(worker, lambda reason: self.lose(worker, reason))
        return worker

    def _of_kind(self, role: str, gpu: bool) -> Iterator[Worker]:
        return (w for w in self.workers.values() if (w.role, w.has_gpu) == (role, gpu))

    def _vacancies(self, node: Node, role: str, gpu: bool) -> int:
        if role not in node.roles:
            return 0
        limit = node.gpus if gpu else node.capacity(role)
        return limit - sum(worker.node.id == node.id for worker in self._of_kind(role, gpu))
