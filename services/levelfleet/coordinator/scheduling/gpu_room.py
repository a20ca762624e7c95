"""Whether a GPU and its node have room for more of a task's workers, and why not."""

from collections.abc import Sequence

from levelfleet.coordinator.scheduling.footprints import CONTEXT_BYTES, Footprint, gb
from levelfleet.coordinator.scheduling.machines import WORKERS_PER_CORE, Gpu
from levelfleet.coordinator.scheduling.pool import Pool
from levelfleet.spec.training import TrainingSpec

# Two contexts, and small pieces of a minibatch.
_LEAST_BYTES = 3 * CONTEXT_BYTES
# A display takes less.
_CONTESTED_SHARE = 0.15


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
    node, reading, needs = gpu.node, gpu.reading, [gpu.footprint(spec, role) for role in roles]
    need = Footprint(sum(each.gpu for each in needs), sum(each.host for each in needs))
    place, others = f"{gpu.name} on {node.host}", gpu.tasks - {task_id}
    if others and (reading.is_exclusive or not reading.total_bytes):
        return f"waiting for {place}, which takes one task at a time"
    if others and any(worker.in_team for worker in gpu.workers):
        return f"waiting for {place}, which a team of learners has to itself"
    is_filled = gpu.room < min(_LEAST_BYTES, reading.total_bytes / 2) and not gpu.tasks
    if need.gpu > gpu.room and (others or is_filled):
        holders = [f"{len(others)} other task{'s' * (len(others) > 1)}"] if others else []
        holders += [f"other programs ({gb(gpu.foreign_bytes)})"] * (gpu.foreign_bytes > 1e8)
        return (
            f"waiting for GPU memory: it needs about {gb(need.gpu)}, and {place} has "
            f"{gb(gpu.room)} of {gb(reading.total_bytes)} left beside {' and '.join(holders)}"
        )
    neighbours = [w for each in pool.gpus_of([node]) for w in each.workers if w.task is not None]
    if all(worker.task == task_id for worker in neighbours):
        return None
    for role in roles:
        seats = WORKERS_PER_CORE[role] * max(node.cpus, node.gpus)
        if sum(worker.role == role for worker in neighbours) >= seats:
            return f"waiting for a core: {node.host} has {node.cpus}, and {seats} {role}s on GPUs"
    busy = [worker for worker in pool.workers.values() if worker.task is not None]
    if need.host > (left := pool.memory_left(node, busy)):
        return (
            f"waiting for memory: it needs about {gb(need.host)}, and {node.host} has "
            f"{gb(left)} left"
        )
    return None
