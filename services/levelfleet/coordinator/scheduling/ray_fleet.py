"""The only place where the coordinator speaks to Ray."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from levelfleet.coordinator.scheduling.machines import Machine, Node, Worker
from levelfleet.coordinator.scheduling.pool import ROLES, role_resource
from levelfleet.core.gpus import confine_to
from levelfleet.core.memory_limits import MemoryLimits
from levelfleet.core.settings import Settings
from levelfleet.worker.shells import LevelfleetActor, LevelfleetLearner

_SHELLS = {"actor": LevelfleetActor, "learner": LevelfleetLearner}
_SEAT = {role_resource("learner"): 0.001}


class RayFleet:
    """Workers belong to this process, so they end with it. Ray's calls block, and get a thread."""

    def __init__(self, coordinator_address: str, settings: Settings) -> None:
        self._coordinator_address, self._settings = coordinator_address, settings
        self._thread = ThreadPoolExecutor(1, "ray")
        self._handles: dict[str, Any] = {}
        self._bundles: dict[str, tuple[Any, int]] = {}
        """The placement group of each learner in a team, and its place in it."""
        self._watchers: dict[str, asyncio.Task[None]] = {}

    def connect(self, ray_address: str, host: str) -> str:
        """Returns a name that changes when Ray's head is restarted."""
        ray.init(
            address=ray_address,
            namespace="levelfleet",
            log_to_driver=False,
            logging_level=logging.WARNING,
            _node_ip_address=host,
        )
        self._classes = {role: ray.remote(shell) for role, shell in _SHELLS.items()}
        return ray.get_runtime_context().get_session_name()

    async def nodes(self) -> list[Node]:
        found = []
        for node in await asyncio.wrap_future(self._thread.submit(ray.nodes)):
            resources = node["Resources"]
            roles = tuple(role for role in ROLES if role_resource(role) in resources)
            if node["Alive"] and roles and resources.get("CPU"):
                cpus, gpus = int(resources["CPU"]), int(resources.get("GPU", 0))
                host, memory = node["NodeManagerAddress"], resources.get("memory", math.inf)
                limits = MemoryLimits.of_resources(resources)
                machine = Machine.of_labels(node["Labels"])
                found.append(Node(node["NodeID"], host, roles, cpus, gpus, memory, limits, machine))
        return found

    def spawn(self, worker: Worker, on_exit: Callable[[str], None]) -> None:
        self._watchers[worker.name] = asyncio.create_task(self._watch(worker, on_exit))

    def reserve(self, team: Sequence[Worker]) -> None:
        self._thread.submit(self._reserve, team)

    def kill(self, worker: Worker) -> None:
        self._watchers.pop(worker.name).cancel()
        self._thread.submit(self._kill, worker)

    def _reserve(self, team: Sequence[Worker]) -> None:
        group = ray.util.placement_group(
            [_SEAT for _ in team],
            bundle_label_selector=[{"ray.io/node-id": worker.node.id} for worker in team],
        )
        self._bundles |= {worker.name: (group, rank) for rank, worker in enumerate(team)}

    def _kill(self, worker: Worker) -> None:
        if handle := self._handles.pop(worker.name, None):
            ray.kill(handle)
        group, _ = self._bundles.pop(worker.name, (None, 0))
        if group and all(other is not group for other, _ in self._bundles.values()):
            ray.util.remove_placement_group(group)

    async def _watch(self, worker: Worker, on_exit: Callable[[str], None]) -> None:
        try:
            await (await asyncio.wrap_future(self._thread.submit(self._start, worker)))
            reason = "lost touch with the coordinator"
        except ray.exceptions.RayTaskError as error:
            reason = f"crashed with {type(error.cause).__name__}: {error.cause}"
        except ray.exceptions.RayActorError:
            reason = "died (killed, out of memory, or crashed in native code)"
        except Exception as error:
            reason = f"could not run: {error}"
        on_exit(reason)

    def _start(self, worker: Worker) -> Any:
        options = {
            "name": worker.name,
            # The pool counts cores and GPUs itself. Ray would hold them for life, idle or not.
            "num_cpus": 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(worker.node.id, soft=False),
        }
        if worker.in_team:
            strategy = PlacementGroupSchedulingStrategy(*self._bundles[worker.name])
            options |= {"scheduling_strategy": strategy, "resources": _SEAT}
        handle = self._classes[worker.role].options(**options).remote(worker.name)
        self._handles[worker.name] = handle
        index = worker.gpu.index if worker.gpu else None
        handle.__ray_call__.remote(lambda shell: confine_to(index))  # calls run in their order
        return handle.serve.remote(self._coordinator_address, asdict(self._settings))
