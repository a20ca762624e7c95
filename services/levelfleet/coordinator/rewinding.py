"""Takes a task's records back to the checkpoint from which it goes on, if it has one."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from levelfleet.coordinator.attempt import Attempt
from levelfleet.coordinator.episodes import write_results
from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.formats.solution import Solution
from levelfleet.store.history import History

if TYPE_CHECKING:
    from levelfleet.coordinator.lifecycle import Lifecycle


def has_lost_its_state(lifecycle: "Lifecycle", task: Any) -> bool:
    """Whether a task that has saved its progress would have to start over."""
    folder, start = lifecycle.folder(task["job_id"], task["level"]), 0
    if task["solved"] and task["has_solution"]:  # robustifying starts from the distilled policy
        with suppress(TaskError):
            start = Solution.loads(folder.solution()).steps
    return task["checkpoint_steps"] > start and not folder.has_whole_checkpoint()


def refuse_to_start_over(lifecycle: "Lifecycle", task: Any) -> None:
    if has_lost_its_state(lifecycle, task):
        job_id, level = task["job_id"], task["level"]
        whose, way_on = f"job {job_id}", f"init_from: {job_id}, which starts from its policy"
        if level is not None:
            whose, way_on = f"level {level} of {whose}", f"reuse: {job_id}, which redoes the level"
        raise BadInput(
            f"{whose} cannot go on from step {task['checkpoint_steps']:,}, as its checkpoints are "
            f"missing or damaged. Put them back, or submit a new job with {way_on}"
        )


def tasks_beyond(lifecycle: "Lifecycle", attempt: Attempt, steps: int) -> list[int]:
    """Those that evaluate or film a policy which a train job kept after `steps`."""
    sql = """SELECT id FROM tasks WHERE job_id = ? AND stage IN ('play', 'film')
             AND json_extract(plan, '$.policy') > ?"""
    kept = attempt.folder.kept_policy(steps).relative_to(lifecycle.jobs_folder / attempt.job_id)
    return [task_id for (task_id,) in lifecycle.store.run(sql, attempt.job_id, str(kept))]


def rewind(lifecycle: "Lifecycle", attempt: Attempt, steps: int) -> None:
    """None of `tasks_beyond` may be running. A repeat finishes what a crash cut short."""
    store, folder, job_id = lifecycle.store, attempt.folder, attempt.job_id
    task = store.one("SELECT * FROM tasks WHERE id = ?", attempt.task_id)
    if steps < task["checkpoint_steps"]:
        refuse_to_start_over(lifecycle, task)
    if steps < task["checkpoint_steps"] or folder.files_beyond(steps):
        aside = folder.set_aside(steps, attempt.number)
        text = f"training went back to step {steps:,}; what had come after it is in {aside}"
        lifecycle.warn(job_id, [text])
    folder.rewind(steps)
    if attempt.level is None:
        History(lifecycle.jobs_folder / job_id).rewind(steps)
    with store.transaction():
        store.update("tasks", attempt.task_id, steps=steps, checkpoint_steps=steps)
        if steps < task["steps"]:
            returns = (row.get("mean_return") for row in folder.metrics.newest(1))
            store.update("tasks", attempt.task_id, mean_return=next(returns, None))
        if outdated := tasks_beyond(lifecycle, attempt, steps):
            for task_id in outdated:  # the rows stay, so that their ids are not handed out again
                store.update("tasks", task_id, stage="void", state="succeeded", error=None)
            store.run("DELETE FROM episodes WHERE job_id = ? AND steps > ?", job_id, steps)
            write_results(lifecycle, job_id)
