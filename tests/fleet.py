"""A scheduler whose workers start no process. They only poll, and report what a test says."""

from collections import Counter

from levelfleet import load_spec
from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.coordinator.scheduling.footprints import CONTEXT_BYTES
from levelfleet.coordinator.scheduling.machines import Machine, Node
from levelfleet.coordinator.scheduling.scheduler import Scheduler
from levelfleet.core.settings import Settings
from levelfleet.transport.v1.workers_pb2 import PollRequest

TRAIN = {"env": "procgen/maze"}
EXPERTS = {"kind": "experts", "env": {"id": "procgen/maze", "levels": "0-99"}}


def node(name, roles="actor learner", cpus=2, gpus=0, gigabytes=64):
    """Nodes whose names are equal up to a slash are on one machine."""
    machine = Machine(name.partition("/")[0], gigabytes * 1e9, gigabytes * 1e9)
    return Node(name, name, tuple(roles.split()), cpus, gpus, gigabytes * 1e9, machine=machine)


class Cluster:
    def __init__(self, home):
        settings = Settings(retry_delay=1e-9)
        self.lifecycle = Lifecycle(home, settings)
        self.scheduler = Scheduler(self.lifecycle, self, settings, "")
        self.card_gigabytes, self.is_exclusive = 80, False
        self.foreign_gigabytes = Counter()
        """By the GPU's index."""
        self.reserved_gigabytes = {}
        """By worker. The others have no CUDA context."""

    def spawn(self, worker, on_exit):
        pass

    def reserve(self, team):
        self.reserved = [worker.node.id for worker in team]

    def kill(self, worker):
        pass

    def run(self, spec, *nodes):
        self.job = self.lifecycle.submit(load_spec(spec))
        return self.groups(*nodes)

    def groups(self, *nodes):
        if nodes:
            self.scheduler.pool.set_nodes(list(nodes))
        self.scheduler.tick()
        for worker in self.scheduler.pool.workers.values():
            self.scheduler.register(worker, self._report(worker))
        return list(self.scheduler.groups.values())

    def _report(self, worker):
        report = PollRequest(pid=1)
        if worker in self.reserved_gigabytes:
            report.gpu_bytes = int(self.reserved_gigabytes[worker] * 1e9)
        for gpu in self.scheduler.pool.gpus_of([worker.node]) if worker.gpu else ():
            ours = [self.reserved_gigabytes[w] for w in gpu.workers if w in self.reserved_gigabytes]
            free = self.card_gigabytes - self.foreign_gigabytes[gpu.index] - sum(ours)
            report.gpus.add(
                number=gpu.index,
                total_bytes=int(self.card_gigabytes * 1e9),
                free_bytes=int(free * 1e9 - len(ours) * CONTEXT_BYTES),
                has_bfloat16=True,
                is_exclusive=self.is_exclusive,
            )
        return report

    def orders(self, worker):
        (assignment,) = self.scheduler.orders(worker).assignments
        return assignment

    @property
    def state(self):
        return self.lifecycle.job(self.job)["state"]
