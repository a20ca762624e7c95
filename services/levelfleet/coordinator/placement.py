"""What a task needs, and whether the nodes that it may use have that free."""

from typing import Any, NamedTuple

from levelfleet.coordinator.blame import Blame
from levelfleet.coordinator.group import Group
from levelfleet.coordinator.pool import ROLES, Node, Pool, Worker
from levelfleet.spec import JobSpec, TrainingSpec

# Each holds a CUDA context, and fewer actors make larger batches.
_ACTORS_PER_GPU = 4


class Needs(NamedTuple):
    leader: str
    """search (a core on any node, as playing takes too), learner or gpu"""
    actors: int
    learners: int = 1

    @property
    def kinds(self) -> set[str]:
        return {self.leader, "actor"} if self.actors or self.leader == "search" else {self.leader}


class Placement:
    def __init__(self, pool: Pool) -> None:
        self._pool, self.blame = pool, Blame()

    def missing_node(self) -> str | None:
        missing = [role for role in ("learner", "actor") if not self._pool.cores(role)]
        return f"no {' or '.join(missing)} node is available" if missing else None

    def wants_gpu(self, spec: TrainingSpec) -> bool:
        device = spec.resources.device
        return device == "cuda" or (device == "auto" and self._pool.gpus > 0)

    def _usable(self, task_id: int, role: str) -> list[Node]:
        return self.blame.usable(task_id, role, self._pool.nodes)

    def _search_nodes(self, task_id: int) -> list[Node]:
        usable = {role: self._usable(task_id, role) for role in ROLES}
        return [node for node in self._pool.nodes if node in usable[node.search_role]]

    def actor_nodes(self, task_id: int, spec: JobSpec) -> list[Node]:
        nodes = [node for node in self._pool.nodes if "actor" in node.roles]
        if isinstance(spec, TrainingSpec) and spec.resources.actor_device == "cuda":
            nodes = [node for node in nodes if node.gpus]
        return self.blame.usable(task_id, "actor", nodes)

    def wanted_learners(self, task_id: int, spec: TrainingSpec, gpu: bool) -> int:
        if spec.resources.learners == 1:
            return 1
        seats = self._pool.seats(gpu, self._usable(task_id, "learner"), in_all=True)
        return max(min(spec.resources.learners, len(seats)), 1)

    def wanted_actors(self, task_id: int, spec: TrainingSpec) -> int:
        asked = spec.resources.actors or (1 if spec.kind == "experts" else spec.shards)
        nodes = self.actor_nodes(task_id, spec)
        if spec.resources.actor_device == "cuda" and not spec.resources.actors:
            asked = min(asked, _ACTORS_PER_GPU * sum(node.gpus for node in nodes))
        return min(asked, spec.shards, self._pool.cores("actor", nodes))

    def free_actors(self, task_id: int, spec: TrainingSpec) -> int:
        return self._pool.room("actor", False, self.actor_nodes(task_id, spec))

    def take_actor(self, task_id: int, spec: TrainingSpec) -> Worker:
        return self._pool.take(task_id, "actor", False, self.actor_nodes(task_id, spec))

    def needs(self, task: Any, spec: JobSpec) -> Needs:
        if task["plan"]:
            return Needs("search", 0)
        assert isinstance(spec, TrainingSpec)
        gpu = self.wants_gpu(spec)
        if task["stage"] == "train":
            actors = self.wanted_actors(task["id"], spec) or 1
            learners = self.wanted_learners(task["id"], spec, gpu)
            return Needs("gpu" if gpu else "learner", actors, learners)
        return Needs("gpu" if gpu and task["stage"] != "search" else "search", 0)

    def lacking(self, task_id: int, spec: JobSpec, needs: Needs) -> set[str]:
        if needs.leader == "search":
            nodes = self._search_nodes(task_id)
            if self._pool.free_to_search(nodes):
                return set()
            # A node with a core to spare has run out of workers.
            return {"search"} | {node.search_role for node in self._pool.with_spare_cores(nodes)}
        assert isinstance(spec, TrainingSpec)
        gpu, nodes = needs.leader == "gpu", self._usable(task_id, "learner")
        if needs.learners > 1:
            fits = len(self._pool.seats(gpu, nodes)) >= needs.learners
        else:
            fits = self._pool.room("learner", gpu, nodes) > 0
        lacking = set() if fits else {needs.leader}
        return lacking | ({"actor"} if self.free_actors(task_id, spec) < needs.actors else set())

    def take_leaders(self, task_id: int, needs: Needs) -> list[Worker]:
        """The leader, and any followers."""
        if needs.leader == "search":
            return [self._pool.take_to_search(task_id, self._search_nodes(task_id))]
        gpu, nodes = needs.leader == "gpu", self._usable(task_id, "learner")
        if needs.learners == 1:
            return [self._pool.take(task_id, "learner", gpu, nodes)]
        return self._pool.take_team(task_id, gpu, self._pool.seats(gpu, nodes)[: needs.learners])

    def has_gpu_for(self, group: Group) -> bool:
        """Whether a group that trains on a CPU would rather have a GPU that is now free."""
        attempt = group.attempt
        if group.leader.has_gpu or not self.wants_gpu(attempt.training):
            return False
        learners = self.wanted_learners(attempt.task_id, attempt.training, gpu=True)
        return not self.lacking(attempt.task_id, attempt.training, Needs("gpu", 0, learners))


def kinds_held_by(group: Group) -> set[str]:
    kinds = {"gpu" if worker.has_gpu else worker.role for worker in group.workers}
    return kinds | {"search"} if group.leader.is_searching else kinds
