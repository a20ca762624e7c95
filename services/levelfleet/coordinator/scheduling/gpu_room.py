"""Whether a GPU and its node have room for more of a task's workers, and why not."""

from collections.abc import Sequence

from levelfleet.coordinator.scheduling.footprints import (
    CONTEXT_BYTES,
    Footprint,
    actor_footprint,
    learner_footprint,
)
from levelfleet.coordinator.scheduling.machines import WORKERS_PER_CORE, Gpu
from levelfleet.coordinator.scheduling.pool import Pool
from levelfleet.spec.training import TrainingSpec

# Two contexts, and small pieces of a minibatch.
_LEAST_BYTES = 3 * CONTEXT_BYTES
# A display takes less.
_CONTESTED_SHARE = 0.15


def footprint(spec: TrainingSpec, gpu: Gpu, role: str) -> Footprint:
    estimate = learner_footprint if role == "learner" else actor_footprint
    return estimate(spec, gpu.reading.has_bfloat16)


def by_preference(pool: Pool, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The least busy first. Among equals: one whose node hosts actors, then a warm one."""

    def rank(gpu: Gpu) -> tuple[float, ...]:
        is_contested = gpu.foreign_bytes > _CONTESTED_SHARE * gpu.reading.total_bytes
        load = len(gpu.tasks) + is_contested
        return gpu.node in pool.doubtful, load, "actor" not in gpu.node.roles, not gpu.workers

    return sorted(gpus, key=rank)


def shortage(
    pool: Pool, gpu: Gpu, task_id: int, spec: TrainingSpec, roles: Sequence[str]
) -> str | None:
    """What a worker of each role would wait for. A task that is alone may exceed the estimates."""
    node, reading, need = gpu.node, gpu.reading, Footprint()
    for role in roles:
        need = need.plus(footprint(spec, gpu, role))
    place, others = f"{gpu.name} on {node.host}", gpu.tasks - {task_id}
    if others and (reading.is_exclusive or not reading.total_bytes):
        return f"waiting for {place}, which takes one task at a time"
    if others and any(worker.in_team for worker in gpu.workers):
        return f"waiting for {place}, which a team of learners has to itself"
    is_filled = gpu.room < min(_LEAST_BYTES, reading.total_bytes / 2) and not gpu.tasks
    if need.gpu > gpu.room and (others or is_filled):
        holders = [f"{len(others)} other task{'s' * (len(others) > 1)}"] if others else []
        holders += [f"other programs ({_gb(gpu.foreign_bytes)})"] * (gpu.foreign_bytes > 1e8)
        return (
            f"waiting for GPU memory: it needs about {_gb(need.gpu)}, and {place} has "
            f"{_gb(gpu.room)} of {_gb(reading.total_bytes)} left beside {' and '.join(holders)}"
        )
    neighbours = [w for each in pool.gpus_of([node]) for w in each.workers if w.task is not None]
    if all(worker.task == task_id for worker in neighbours):
        return None
    for role in roles:
        seats = WORKERS_PER_CORE[role] * max(node.cpus, node.gpus)
        if sum(worker.role == role for worker in neighbours) >= seats:
            return f"waiting for a core: {node.host} has {node.cpus}, and {seats} {role}s on GPUs"
    busy = (w for w in pool.workers.values() if w.task is not None and w.node == node)
    if need.host > (left := node.memory - sum(worker.host_bytes for worker in busy)):
        return (
            f"waiting for memory: it needs about {_gb(need.host)}, and {node.host} has "
            f"{_gb(left)} left"
        )
    return None


def _gb(count: float) -> str:
    return f"{max(count, 0) / 1e9:.1f} GB"
