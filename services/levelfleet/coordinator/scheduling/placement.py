"""What a task needs, and whether the nodes that it may use have that free."""

from typing import Any, NamedTuple

from levelfleet.coordinator.scheduling.actor_seats import ActorSeats
from levelfleet.coordinator.scheduling.gpu_room import by_preference, shortage
from levelfleet.coordinator.scheduling.group import Group
from levelfleet.coordinator.scheduling.machines import Gpu, Node, Worker
from levelfleet.coordinator.scheduling.node_faults import NodeFaults
from levelfleet.coordinator.scheduling.pool import ROLES, Pool
from levelfleet.spec.base import JobSpec
from levelfleet.spec.training import TrainingSpec

BUSY = "waiting for workers to come free"


class Needs(NamedTuple):
    leader: str
    """core (one worker on any node, solo), learner or gpu"""
    actors: int
    """On CPUs, and all at once."""
    learners: int = 1
    gpu_actor: bool = False
    """It starts with one, and takes others as they come free."""

    @property
    def kinds(self) -> set[str]:
        kinds = {self.leader, "gpu"} if self.gpu_actor else {self.leader}
        return kinds | {"actor"} if self.actors or self.leader == "core" else kinds


class Placement:
    def __init__(self, pool: Pool, faults: NodeFaults) -> None:
        self._pool, self._faults, self.actors = pool, faults, ActorSeats(pool, faults)

    def missing_node(self) -> str | None:
        missing = [role for role in ("learner", "actor") if not self._pool.cores(role)]
        return f"no {' or '.join(missing)} node is available" if missing else None

    def wants_gpu(self, spec: TrainingSpec) -> bool:
        device = spec.resources.device
        return device == "cuda" or (device == "auto" and self._pool.gpus > 0)

    def _usable(self, task_id: int, role: str) -> list[Node]:
        return self._faults.usable(task_id, role, self._pool.nodes)

    def _solo_nodes(self, task_id: int) -> list[Node]:
        usable = {role: self._usable(task_id, role) for role in ROLES}
        return [node for node in self._pool.nodes if node in usable[node.solo_role]]

    def wanted_learners(self, task_id: int, spec: TrainingSpec, gpu: bool) -> int:
        if spec.resources.learners == 1:
            return 1
        seats = self._pool.seats(gpu, self._usable(task_id, "learner"), in_all=True)
        return max(min(spec.resources.learners, len(seats)), 1)

    def needs(self, task: Any, spec: JobSpec) -> Needs:
        runs_on = spec.stages[task["stage"]].runs_on
        if runs_on == "core" or not isinstance(spec, TrainingSpec):
            return Needs("core", 0)
        gpu = self.wants_gpu(spec)
        if runs_on == "device":
            return Needs("gpu" if gpu else "core", 0)
        gpu_actor = self.actors.use_gpus(task["id"], spec, gpu)
        actors = 0 if gpu_actor else self.actors.wanted(task["id"], spec) or 1
        learners = self.wanted_learners(task["id"], spec, gpu)
        return Needs("gpu" if gpu else "learner", actors, learners, gpu_actor)

    def lacking(self, task_id: int, spec: JobSpec, needs: Needs) -> dict[str, str]:
        """The kinds of worker that it must wait for, each with what its status should say."""
        if needs.leader == "core":
            nodes = self._solo_nodes(task_id)
            if self._pool.free_for_solo(nodes):
                return {}
            # A node with a core to spare has run out of workers.
            spare = self._pool.with_spare_cores(nodes)
            return dict.fromkeys(("core", *(node.solo_role for node in spare)), BUSY)
        assert isinstance(spec, TrainingSpec)
        gpu, nodes, lacking = needs.leader == "gpu", self._usable(task_id, "learner"), {}
        if needs.learners > 1 or not gpu:
            if len(self._pool.seats(gpu, nodes)) < needs.learners:
                lacking[needs.leader] = f"waiting for {needs.learners} idle GPUs" if gpu else BUSY
            if needs.gpu_actor and (reason := self.actors.shortage(task_id, spec)):
                lacking.setdefault("gpu", reason)
        elif isinstance(found := self._gpu_for(task_id, spec, needs), str):
            lacking["gpu"] = found
        if self.actors.free(task_id, spec) < needs.actors:
            lacking["actor"] = BUSY
        return lacking

    def _gpu_for(self, task_id: int, spec: TrainingSpec, needs: Needs) -> Gpu | str:
        """The best that has room for the learner and for an actor beside it, or why none has."""
        nodes = [node for node in self._usable(task_id, "learner") if "learner" in node.roles]
        hosts = self.actors.gpu_hosts(task_id, spec) if needs.gpu_actor else []
        reasons = []
        for gpu in by_preference(self._pool, self._pool.gpus_of(nodes)):
            roles = ("learner", "actor") if gpu.node in hosts else ("learner",)
            reason = shortage(self._pool, gpu, task_id, spec, roles)
            if hosts and gpu.node not in hosts:
                reason = reason or self.actors.shortage(task_id, spec)
            if not reason:
                return gpu
            reasons.append(reason)
        return reasons[0] if reasons else "no GPU node is available"

    def take_leaders(self, task_id: int, spec: JobSpec, needs: Needs) -> list[Worker]:
        """The leader, and any followers."""
        if needs.leader == "core":
            return [self._pool.take_solo(task_id, self._solo_nodes(task_id))]
        assert isinstance(spec, TrainingSpec)
        on_gpu, nodes = needs.leader == "gpu", self._usable(task_id, "learner")
        if needs.learners > 1:
            return self._pool.take_team(task_id, self._pool.seats(on_gpu, nodes)[: needs.learners])
        if not on_gpu:
            return [self._pool.take(task_id, "learner", nodes)]
        gpu = self._gpu_for(task_id, spec, needs)
        assert isinstance(gpu, Gpu)
        return [self._pool.take_on(gpu, task_id, "learner", gpu.footprint(spec, "learner"))]

    def reason_to_move(self, group: Group) -> str | None:
        task_id, spec = group.attempt.task_id, group.attempt.training
        if spec.resources.actor_device == "auto" and any(
            actor.gpu and actor.gpu.reading.is_exclusive for actor in group.actors
        ):
            return "the GPU admits one process at a time; moving the actors to CPUs"
        if group.leader.gpu or not self.wants_gpu(spec):
            return None
        learners = self.wanted_learners(task_id, spec, gpu=True)
        needs = Needs("gpu", 0, learners, self.actors.use_gpus(task_id, spec, True))
        return None if self.lacking(task_id, spec, needs) else "a GPU has come free; moving to it"


def kinds_held_by(group: Group) -> set[str]:
    kinds = {"gpu" if worker.gpu else worker.role for worker in group.workers}
    return kinds | {"core"} if group.leader.is_solo else kinds
