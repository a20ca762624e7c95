"""How many actors a task should have, and where."""

from collections import Counter
from collections.abc import Iterator

from levelfleet.coordinator.scheduling.gpu_room import by_preference, shortage
from levelfleet.coordinator.scheduling.group import Group
from levelfleet.coordinator.scheduling.machines import Gpu, Node, Worker
from levelfleet.coordinator.scheduling.node_faults import NodeFaults
from levelfleet.coordinator.scheduling.pool import Pool
from levelfleet.coordinator.scheduling.shares import deal
from levelfleet.spec.base import JobSpec
from levelfleet.spec.training import TrainingSpec


def acts_on_gpu(spec: TrainingSpec, trains_on_gpu: bool) -> bool:
    """Where its actors' host has one.

    An expert's few envs are not worth a CUDA context, and dozens of contexts would wait for one
    another. Shards that each play weights of their own make no batch.
    """
    if spec.resources.actor_device != "auto":
        return spec.resources.actor_device == "cuda"
    return trains_on_gpu and not spec.is_per_level and not spec.algorithm.perturbation


class ActorSeats:
    def __init__(self, pool: Pool, faults: NodeFaults) -> None:
        self._pool, self._faults = pool, faults

    def nodes(self, task_id: int, spec: JobSpec) -> list[Node]:
        nodes = [node for node in self._pool.nodes if "actor" in node.roles]
        if isinstance(spec, TrainingSpec) and spec.resources.actor_device == "cuda":
            nodes = [node for node in nodes if node.gpus]
        usable = self._faults.usable(task_id, "actor", nodes)
        # A silent node's seats stay empty, so that the task can take them again when it is back.
        return [node for node in usable if node not in self._pool.doubtful] or usable

    def gpu_hosts(self, task_id: int, spec: TrainingSpec) -> list[Node]:
        def can_share(node: Node) -> bool:
            return not any(gpu.reading.is_exclusive for gpu in self._pool.gpus_of([node]))

        insists = spec.resources.actor_device == "cuda"
        return [n for n in self.nodes(task_id, spec) if n.gpus and (insists or can_share(n))]

    def use_gpus(self, task_id: int, spec: TrainingSpec, trains_on_gpu: bool) -> bool:
        return acts_on_gpu(spec, trains_on_gpu) and bool(self.gpu_hosts(task_id, spec))

    def wanted(self, task_id: int, spec: TrainingSpec) -> int:
        """The most that it should have."""
        asked = spec.resources.actors or (1 if spec.is_per_level else spec.shards)
        return min(asked, spec.shards, self._pool.cores("actor", self.nodes(task_id, spec)))

    def free(self, task_id: int, spec: TrainingSpec) -> int:
        """On CPUs."""
        return self._pool.room("actor", self.nodes(task_id, spec))

    def shortage(self, task_id: int, spec: TrainingSpec) -> str | None:
        """Why no GPU has room for one."""
        gpus = by_preference(self._pool, self._pool.gpus_of(self.gpu_hosts(task_id, spec)))
        reasons = [shortage(self._pool, gpu, task_id, spec, ["actor"]) for gpu in gpus]
        return reasons[0] if all(reasons) else None

    def take(self, group: Group) -> Worker | None:
        """One more, if the group should have it and there is room."""
        task_id, spec = group.attempt.task_id, group.attempt.training
        if len(group.actors) >= self.wanted(task_id, spec):
            return None
        if not self.use_gpus(task_id, spec, bool(group.leader.gpu)):
            nodes = self.nodes(task_id, spec)
            return self._pool.take(task_id, "actor", nodes) if self.free(task_id, spec) else None
        for seat in self._empty_seats(group):
            if isinstance(seat, Gpu):
                return self._pool.take_on(seat, task_id, "actor", seat.footprint(spec, "actor"))
            if self._pool.room("actor", [seat]):
                return self._pool.take(task_id, "actor", [seat])
        return None

    def _empty_seats(self, group: Group) -> Iterator[Gpu | Node]:
        """Hosts get shards by their cores. One with a GPU plays its shards in one actor."""
        pool, task_id, spec = self._pool, group.attempt.task_id, group.attempt.training
        if not (hosts := self._gpus_by_host(group)):
            return

        def is_elsewhere(node: Node) -> bool:
            """A CPU actor would take cores from a GPU actor on its machine, and do less."""
            return all(node.machine.id != host.machine.id for host in hosts)

        passed_over = self.gpu_hosts(task_id, spec)
        nodes = [*hosts] + [
            node
            for node in self.nodes(task_id, spec)
            if node not in passed_over and (spec.resources.actors or is_elsewhere(node))
        ]
        cores = [pool.cores("actor", [node]) for node in nodes]
        count = min(spec.resources.actors or spec.shards, spec.shards)
        present = Counter(actor.node for actor in group.actors)
        for index, share in Counter(deal(count, cores, assured=1)).items():
            node = nodes[index]
            most = 1 if node in hosts and not spec.resources.actors else min(share, cores[index])
            if present[node] >= most:
                continue
            if node not in hosts:
                yield node
                continue
            heads = Counter(actor.gpu for actor in group.actors)
            for gpu in sorted(hosts[node], key=heads.__getitem__):
                is_beside_learner = gpu is group.leader.gpu and not present[node]
                if is_beside_learner or not shortage(pool, gpu, task_id, spec, ["actor"]):
                    yield gpu

    def _gpus_by_host(self, group: Group) -> dict[Node, list[Gpu]]:
        """Best first. Beyond its first host, a task takes only hosts that no other is using."""
        pool, task_id, spec = self._pool, group.attempt.task_id, group.attempt.training
        gpus = by_preference(pool, pool.gpus_of(self.gpu_hosts(task_id, spec)))
        gpus.sort(key=lambda gpu: (gpu is not group.leader.gpu, task_id not in gpu.tasks))
        hosts: dict[Node, list[Gpu]] = {}
        for gpu in gpus:
            is_near = not hosts or gpu.node in hosts
            if task_id in gpu.tasks or (
                (is_near or not any(each.tasks for each in pool.gpus_of([gpu.node])))
                and not shortage(pool, gpu, task_id, spec, ["actor"])
            ):
                hosts.setdefault(gpu.node, []).append(gpu)
        return hosts
