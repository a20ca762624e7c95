"""A job as clients see it: what the store holds, and what is happening now."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from levelfleet.coordinator.attempt import Attempt
from levelfleet.coordinator.dependencies import awaited_by
from levelfleet.core.formats.layout import (
    COMPARISON_NAME,
    LEVELS_FOLDER,
    POLICY_NAME,
    REPLAYS_FOLDER,
    SOLUTION_NAME,
    SUMMARY_NAME,
)
from levelfleet.core.formats.results import Summary
from levelfleet.store.history import History
from levelfleet.transport.v1 import jobs_pb2

if TYPE_CHECKING:
    from levelfleet.coordinator.lifecycle import Lifecycle

# A train job's evaluations are tasks too, but their steps are not its steps.
_SUMMARY = """
    SELECT jobs.id, name, kind, env, priority, task_budget, warnings, jobs.state, jobs.error,
           submitted_at, started_at, finished_at, pipeline_id, held,
           COUNT(tasks.id) AS tasks,
           COALESCE(SUM(steps), 0) AS steps,
           SUM(checkpoint_steps) AS checkpoint_steps,
           SUM(solved) AS solved,
           MAX(has_policy) AS has_policy,
           AVG(COALESCE(greedy_return, mean_return)) AS mean_return,
           SUM(tasks.state IN ('succeeded', 'failed')) AS done,
           SUM(CASE WHEN tasks.state IN ('succeeded', 'failed') THEN steps ELSE 0 END) AS done_steps
    FROM jobs LEFT JOIN tasks
        ON tasks.job_id = jobs.id AND stage != 'wait' AND (plan ISNULL OR kind != 'train')
    {where} GROUP BY jobs.rowid ORDER BY jobs.rowid
"""


@dataclass(frozen=True)
class Activity:
    """What is being done for a job at this moment."""

    attempts: Sequence[Attempt] = ()
    workers: Sequence[jobs_pb2.Worker] = ()
    waiting: str | None = None


Activities = Mapping[str, Activity]


def describe_job(
    lifecycle: "Lifecycle", job_id: str, now: Activities, details: bool
) -> jobs_pb2.Job:
    """`details` are the lists that can be long: experts, results, scores and a pipeline's jobs."""
    lifecycle.job(job_id)
    where = "WHERE jobs.id = ?1 OR pipeline_id = ?1"
    job, *members = _summaries(
        lifecycle, lifecycle.store.run(_SUMMARY.format(where=where), job_id), now
    )
    if details:
        for each in (job, *members):
            _add_outputs(each)
        job.jobs.extend(members)
        if job.kind == "experts":
            _add_experts(lifecycle, job)
        elif job.kind in ("evaluate", "replays"):
            _add_results(lifecycle, job)
    return job


def describe_jobs(lifecycle: "Lifecycle", now: Activities) -> list[jobs_pb2.Job]:
    return _summaries(
        lifecycle, lifecycle.store.run(_SUMMARY.format(where="WHERE NOT deleted")), now
    )


def log_lines(lifecycle: "Lifecycle", job_id: str, after: int) -> list[jobs_pb2.LogLine]:
    """The next lines of a job's log, or of those of a pipeline's jobs; at most a thousand."""
    sql = """SELECT number, time, severity,
                    CASE WHEN job_id = ?1 THEN message ELSE name || ': ' || message END AS message
             FROM logs JOIN jobs ON id = job_id WHERE (id = ?1 OR pipeline_id = ?1) AND number > ?2
             ORDER BY number LIMIT 1000"""
    return [jobs_pb2.LogLine(**row) for row in lifecycle.store.run(sql, job_id, after)]


def _summaries(lifecycle: "Lifecycle", rows: Any, now: Activities) -> list[jobs_pb2.Job]:
    jobs = {row["id"]: _summary(lifecycle, row, now.get(row["id"], Activity())) for row in rows}
    for job in jobs.values():
        if pipeline := jobs.get(job.pipeline):
            pipeline.tasks += 1
            pipeline.tasks_done += job.HasField("finished_at")
            pipeline.steps += job.steps if job.budget else 0
            pipeline.budget += job.budget
            pipeline.steps_per_second += job.steps_per_second
            pipeline.workers.extend(w for w in job.workers if w not in pipeline.workers)
            pipeline.warnings.extend(w for w in job.warnings if w not in pipeline.warnings)
    return list(jobs.values())


def _summary(lifecycle: "Lifecycle", row: Any, activity: Activity) -> jobs_pb2.Job:
    copied = (
        "id", "name", "kind", "env", "priority", "state", "error", "steps", "checkpoint_steps",
        "mean_return", "submitted_at", "started_at", "finished_at", "tasks",
    )  # fmt: skip
    job = jobs_pb2.Job(
        **{name: row[name] for name in copied},
        budget=float(row["task_budget"] * max(row["tasks"], 1)),
        warnings=json.loads(row["warnings"]),
        folder=f"{lifecycle.jobs_folder}/{row['id']}",
        workers=activity.workers,
        waiting=activity.waiting,
        steps_per_second=sum(attempt.steps_per_second for attempt in activity.attempts),
        tasks_done=row["done"],
        pipeline=row["pipeline_id"],
    )
    if row["held"] and job.state == "queued" and (awaited := awaited_by(lifecycle, job.id)):
        job.waiting = f"waiting for job {awaited[0][0]}"
    if lags := [a.newest["policy_lag"] for a in activity.attempts if "policy_lag" in a.newest]:
        job.policy_lag = fmean(lags)
    if job.steps_per_second:
        job.seconds_left = _steps_left(row) / job.steps_per_second
    if job.kind == "experts":
        job.levels, job.levels_done, job.levels_solved = (
            job.tasks,
            job.tasks_done,
            row["solved"] or 0,
        )
    elif row["has_policy"]:
        job.policy = f"{job.folder}/{POLICY_NAME}"
    elif job.kind in ("evaluate", "replays") and job.state == "succeeded":
        sql = 'SELECT AVG("return") FROM episodes WHERE job_id = ?'
        job.mean_return = lifecycle.store.one(sql, job.id)[0]
        if job.kind == "replays":
            job.replays = f"{job.folder}/{REPLAYS_FOLDER}"
    return job


def _add_outputs(job: jobs_pb2.Job) -> None:
    job.changes.extend(map(str, History(Path(job.folder)).changes))
    with suppress(FileNotFoundError):
        if job.kind == "compare":
            job.comparison = Path(job.folder, COMPARISON_NAME).read_text()
        for score in Summary.loads(Path(job.folder, SUMMARY_NAME).read_bytes()).scores:
            job.scores.add(**asdict(score))


def _add_experts(lifecycle: "Lifecycle", job: jobs_pb2.Job) -> None:
    sql = """SELECT level, state, solved, greedy_return, steps, error, cpu_seconds, reason,
                    best_return, robustness, stage,
                    CASE WHEN has_policy THEN ?2 || level || ?3 END AS policy,
                    CASE WHEN has_solution THEN ?2 || level || ?4 END AS solution
             FROM tasks WHERE job_id = ?1 AND level NOTNULL ORDER BY level"""
    paths = f"{job.folder}/{LEVELS_FOLDER}/", f"/{POLICY_NAME}", f"/{SOLUTION_NAME}"
    rows = lifecycle.store.run(sql, job.id, *paths)
    names = [column[0] for column in rows.description]
    for values in rows:
        job.experts.add(**dict(zip(names, values, strict=True), solved=bool(values["solved"])))


def _add_results(lifecycle: "Lifecycle", job: jobs_pb2.Job) -> None:
    sql = """SELECT expert, level, held_out, "return" FROM episodes WHERE job_id = ?
             ORDER BY expert, level, episode"""
    for (expert, level, held_out), rows in groupby(
        lifecycle.store.run(sql, job.id), lambda r: r[:3]
    ):
        returns = [row["return"] for row in rows]
        job.results.add(level=level, returns=returns, expert=expert, held_out=bool(held_out))


def _steps_left(row: Any) -> float:
    """Levels stop early, so those to come are taken to cost what the finished ones did."""
    left, spent_on_them = row["tasks"] - row["done"], row["steps"] - row["done_steps"]
    if row["done"] and (typical := left * row["done_steps"] / row["done"]) > spent_on_them:
        return typical - spent_on_them
    return max(left * row["task_budget"] - spent_on_them, 0)
