"""What a job takes over from the jobs that its `reuse` and `init_from` name."""

from typing import TYPE_CHECKING, Any

from levelfleet.coordinator.rewinding import has_lost_its_state
from levelfleet.core.errors import SpecError
from levelfleet.spec.base import JobSpec
from levelfleet.spec.training import TrainingSpec

if TYPE_CHECKING:
    from levelfleet.coordinator.lifecycle import Lifecycle

_CARRIED = (
    "stage", "slices", "steps", "furthest_steps", "checkpoint_steps", "has_policy", "mean_return",
    "solved", "greedy_return", "best_return", "robustness", "cpu_seconds", "reason", "has_solution",
)  # fmt: skip


def has_more_to_do(task: Any, before: JobSpec, now: JobSpec) -> bool:
    """Whether a task that ran under one spec should run again under another."""
    if task["plan"] or task["stage"] == "wait":
        return task["state"] != "succeeded"
    assert isinstance(before, TrainingSpec) and isinstance(now, TrainingSpec)
    if task["state"] != "succeeded" or next_stage(task, now) != task["stage"]:
        return next_stage(task, now) is not None
    cap = (task["reason"] or "").partition(":")[0]
    if not cap and task["solved"] and task["has_solution"] and (practice := now.algorithm.practice):
        return task["robustness"] is None or task["robustness"] < practice.target
    if cap == "steps":
        return now.budget > before.budget
    if cap == "time_limit":
        return before.time_limit is not None and (now.time_limit or 1e30) > before.time_limit
    return False


def next_stage(task: Any, spec: JobSpec) -> str | None:
    """Where a task goes on. Asking for robustifying adds a stage, and not asking takes it away."""
    stages = spec.stages
    if task["solved"] and task["has_solution"]:
        return "train" if "train" in stages else None
    return task["stage"]


def inherit(lifecycle: "Lifecycle", job_id: str, spec: TrainingSpec) -> None:
    if spec.init_from:
        sources = _tasks_of(lifecycle, spec.init_from)
        for level in spec.env.levels if spec.kind == "experts" else [None]:
            if level not in sources or not sources[level]["has_policy"]:
                which = "" if level is None else f" for level {level}"
                raise SpecError(f"init_from: job {spec.init_from} has no policy{which} yet")
            lifecycle.folder(job_id, level).start_from(lifecycle.folder(spec.init_from, level))
    if spec.reuse:
        sources, before = _tasks_of(lifecycle, spec.reuse), lifecycle.spec(spec.reuse)
        tasks = lifecycle.store.run(
            "SELECT id, level FROM tasks WHERE job_id = ?", job_id
        ).fetchall()
        finished = 0
        for task_id, level in (task for task in tasks if task["level"] in sources):
            continues = has_more_to_do(source := sources[level], before, spec)
            if continues and has_lost_its_state(lifecycle, source):
                text = f"its checkpoints in job {spec.reuse} are lost, so it starts afresh"
                lifecycle.log(job_id, "warning", text, level)
                continue
            lifecycle.folder(job_id, level).copy_from(lifecycle.folder(spec.reuse, level))
            lifecycle.store.update("tasks", task_id, **{name: source[name] for name in _CARRIED})
            if continues:
                lifecycle.queue_again(job_id, source, spec, task_id)
            else:
                finished += 1
                lifecycle.store.update("tasks", task_id, state="succeeded")
        lifecycle.log(
            job_id, "info", f"{finished:,} levels are reused from job {spec.reuse} as they are"
        )


def _tasks_of(lifecycle: "Lifecycle", source: str) -> dict[int | None, Any]:
    rows = lifecycle.store.run("SELECT * FROM tasks WHERE job_id = ? AND plan ISNULL", source)
    return {row["level"]: row for row in rows}
