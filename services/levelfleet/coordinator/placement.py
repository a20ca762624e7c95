"""What a task needs, and whether the nodes that it may use have that free."""

from typing import Any, NamedTuple

from levelfleet.coordinator.blame import Blame
from levelfleet.coordinator.group import Group
from levelfleet.coordinator.pool import ROLES, Node, Pool, Worker
from levelfleet.spec import JobSpec


class Needs(NamedTuple):
    leader: str
    """search (a core, on any node), learner or gpu"""
    actors: int

    @property
    def kinds(self) -> set[str]:
        return {self.leader, "actor"} if self.actors or self.leader == "search" else {self.leader}


class Placement:
    def __init__(self, pool: Pool) -> None:
        self._pool, self.blame = pool, Blame()

    def missing_node(self) -> str | None:
        missing = [role for role in ("learner", "actor") if not self._pool.cores(role)]
        return f"no {' or '.join(missing)} node is available" if missing else None

    def wants_gpu(self, spec: JobSpec) -> bool:
        device = spec.resources.device
        return device == "cuda" or (device == "auto" and self._pool.gpus > 0)

    def _usable(self, task_id: int, role: str) -> list[Node]:
        return self.blame.usable(task_id, role, self._pool.nodes)

    def _search_nodes(self, task_id: int) -> list[Node]:
        usable = {role: self._usable(task_id, role) for role in ROLES}
        return [node for node in self._pool.nodes if node in usable[node.search_role]]

    def wanted_actors(self, task_id: int, spec: JobSpec) -> int:
        asked = spec.resources.actors or (1 if spec.kind == "experts" else spec.shards)
        return min(asked, spec.shards, self._pool.cores("actor", self._usable(task_id, "actor")))

    def free_actors(self, task_id: int) -> int:
        return self._pool.room("actor", False, self._usable(task_id, "actor"))

    def take(self, task_id: int, role: str, gpu: bool = False) -> Worker:
        return self._pool.take(task_id, role, gpu, self._usable(task_id, role))

    def needs(self, task: Any, spec: JobSpec) -> Needs:
        gpu = self.wants_gpu(spec)
        if task["stage"] == "train":
            return Needs("gpu" if gpu else "learner", self.wanted_actors(task["id"], spec) or 1)
        return Needs("gpu" if gpu and task["stage"] == "distil" else "search", 0)

    def lacking(self, task_id: int, needs: Needs) -> set[str]:
        if needs.leader == "search":
            nodes = self._search_nodes(task_id)
            if self._pool.free_to_search(nodes):
                return set()
            # A node with a core to spare has run out of workers.
            return {"search"} | {node.search_role for node in self._pool.with_spare_cores(nodes)}
        gpu, nodes = needs.leader == "gpu", self._usable(task_id, "learner")
        lacking = set() if self._pool.room("learner", gpu, nodes) else {needs.leader}
        return lacking | ({"actor"} if self.free_actors(task_id) < needs.actors else set())

    def take_leader(self, task_id: int, needs: Needs) -> Worker:
        if needs.leader == "search":
            return self._pool.take_to_search(task_id, self._search_nodes(task_id))
        return self.take(task_id, "learner", needs.leader == "gpu")

    def has_gpu_for(self, group: Group) -> bool:
        """Whether a group that trains on a CPU would rather have a GPU that is now free."""
        attempt = group.attempt
        if group.leader.has_gpu or not self.wants_gpu(attempt.spec):
            return False
        return not self.lacking(attempt.task_id, Needs("gpu", 0))


def kinds_held_by(group: Group) -> set[str]:
    kinds = {"gpu" if worker.has_gpu else worker.role for worker in group.workers}
    return kinds | {"search"} if group.leader.is_searching else kinds
