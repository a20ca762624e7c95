"""Jobs that wait for others. Until it is released, such a job has one task, in the stage `wait`."""

from typing import TYPE_CHECKING

from levelfleet.coordinator.planning import Planner
from levelfleet.core.errors import cause_of
from levelfleet.spec.base import JobSpec
from levelfleet.spec.references import UPLOAD_PREFIX
from levelfleet.store.database import ENDED

if TYPE_CHECKING:
    from levelfleet.coordinator.lifecycle import Lifecycle

WAIT = "wait"


def plan_or_hold(lifecycle: "Lifecycle", job_id: str, spec: JobSpec, in_pipeline: bool) -> None:
    """Outside a pipeline, what can be taken from a running job is taken as it is now."""
    awaited = {
        reference.job
        for reference in spec.references()
        if not reference.job.startswith(UPLOAD_PREFIX)
        and lifecycle.job(reference.job)["state"] not in ENDED
        and (in_pipeline or not (reference.steps or reference.field in ("reuse", "init_from")))
    }
    if not awaited:
        return Planner(lifecycle, job_id).plan(spec)
    for source in sorted(awaited):
        lifecycle.store.insert("dependencies", job_id=job_id, source_id=source)
    lifecycle.store.insert("tasks", job_id=job_id, stage=WAIT)
    lifecycle.store.update("jobs", job_id, held=True)


def awaited_by(lifecycle: "Lifecycle", job_id: str) -> list[tuple[str, str]]:
    """The id and the state of each job that it needs, and that has not succeeded."""
    sql = """SELECT id, state FROM dependencies JOIN jobs ON id = source_id
             WHERE job_id = ? AND state != 'succeeded' ORDER BY jobs.rowid"""
    return [tuple(row) for row in lifecycle.store.run(sql, job_id)]


def held_for(lifecycle: "Lifecycle", source_id: str) -> list[str]:
    sql = """SELECT id FROM dependencies JOIN jobs ON id = job_id
             WHERE source_id = ? AND held AND state = 'queued' ORDER BY jobs.rowid"""
    return [row["id"] for row in lifecycle.store.run(sql, source_id)]


def review(lifecycle: "Lifecycle", job_id: str) -> None:
    """Releases a held job if it can start, and ends it if it never can."""
    store, awaited = lifecycle.store, awaited_by(lifecycle, job_id)
    sql = "UPDATE tasks SET state = ?, error = ? WHERE job_id = ? AND stage = ?"
    for source, state in awaited:
        if state in ENDED:
            error = f"it needs job {source}, which failed" if state == "failed" else None
            store.run(sql, state, error, job_id, WAIT)
            return lifecycle.log(job_id, "warning", f"job {source}, which it needs, is {state}")
    if not awaited:
        try:
            with store.savepoint():
                store.run("DELETE FROM tasks WHERE job_id = ?", job_id)
                store.update("jobs", job_id, held=False)
                Planner(lifecycle, job_id).plan(lifecycle.spec(job_id))
        except Exception as error:  # its own failure, and not that of the job which has just ended
            store.run(sql, "failed", cause_of(error), job_id, WAIT)
