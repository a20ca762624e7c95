"""A job as clients see it: what the store holds, and what is happening now."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from levelfleet.coordinator.folders import LEVELS_FOLDER, POLICY_NAME, SOLUTION_NAME
from levelfleet.coordinator.ledger import Attempt, Ledger
from levelfleet.transport.v1 import jobs_pb2

_SUMMARY = """
    SELECT jobs.id, name, kind, env, priority, task_budget, warnings, jobs.state, jobs.error,
           submitted_at, started_at, finished_at,
           COUNT(*) AS tasks,
           SUM(steps) AS steps,
           SUM(checkpoint_steps) AS checkpoint_steps,
           SUM(solved) AS solved,
           MAX(has_policy) AS has_policy,
           AVG(COALESCE(greedy_return, mean_return)) AS mean_return,
           SUM(tasks.state IN ('succeeded', 'failed')) AS done,
           SUM(CASE WHEN tasks.state IN ('succeeded', 'failed') THEN steps ELSE 0 END) AS done_steps
    FROM jobs JOIN tasks ON tasks.job_id = jobs.id {where}
    GROUP BY jobs.rowid ORDER BY jobs.rowid
"""


@dataclass(frozen=True)
class Activity:
    """What is being done for a job at this moment."""

    attempts: Sequence[Attempt] = ()
    workers: Sequence[jobs_pb2.Worker] = ()
    waiting: str | None = None


def describe_job(ledger: Ledger, job_id: str, activity: Activity, experts: bool) -> jobs_pb2.Job:
    ledger.job(job_id)
    row = ledger.store.one(_SUMMARY.format(where="WHERE jobs.id = ?"), job_id)
    job = _summary(ledger, row, activity)
    if experts and job.kind == "experts":
        sql = """SELECT level, state, solved, greedy_return, steps, error, cpu_seconds, reason,
                        best_return, robustness, stage,
                        CASE WHEN has_policy THEN ?2 || level || ?3 END AS policy,
                        CASE WHEN has_solution THEN ?2 || level || ?4 END AS solution
                 FROM tasks WHERE job_id = ?1 ORDER BY level"""
        paths = f"{job.folder}/{LEVELS_FOLDER}/", f"/{POLICY_NAME}", f"/{SOLUTION_NAME}"
        rows = ledger.store.run(sql, job_id, *paths)
        names = [column[0] for column in rows.description]
        for values in rows:
            job.experts.add(**dict(zip(names, values, strict=True), solved=bool(values["solved"])))
    return job


def describe_jobs(ledger: Ledger, activities: dict[str, Activity]) -> list[jobs_pb2.Job]:
    rows = ledger.store.run(_SUMMARY.format(where=""))
    return [_summary(ledger, row, activities.get(row["id"], Activity())) for row in rows]


def log_lines(ledger: Ledger, job_id: str, after: int) -> list[jobs_pb2.LogLine]:
    """The next lines of a job's log; at most a thousand."""
    sql = """SELECT number, time, severity, message FROM logs WHERE job_id = ? AND number > ?
             ORDER BY number LIMIT 1000"""
    return [jobs_pb2.LogLine(**row) for row in ledger.store.run(sql, job_id, after)]


def _summary(ledger: Ledger, row: Any, activity: Activity) -> jobs_pb2.Job:
    copied = (
        "id", "name", "kind", "env", "priority", "state", "error", "steps", "checkpoint_steps",
        "mean_return", "submitted_at", "started_at", "finished_at",
    )  # fmt: skip
    job = jobs_pb2.Job(
        **{name: row[name] for name in copied},
        budget=float(row["task_budget"] * row["tasks"]),
        warnings=json.loads(row["warnings"]),
        folder=f"{ledger.jobs_folder}/{row['id']}",
        workers=activity.workers,
        waiting=activity.waiting,
        steps_per_second=sum(attempt.steps_per_second for attempt in activity.attempts),
    )
    if lags := [a.policy_lag for a in activity.attempts if a.policy_lag is not None]:
        job.policy_lag = fmean(lags)
    if job.steps_per_second:
        job.seconds_left = _steps_left(row) / job.steps_per_second
    if job.kind == "experts":
        job.levels, job.levels_done, job.levels_solved = row["tasks"], row["done"], row["solved"]
    elif row["has_policy"]:
        job.policy = f"{job.folder}/{POLICY_NAME}"
    return job


def _steps_left(row: Any) -> float:
    """Levels stop early, so those to come are taken to cost what the finished ones did."""
    left, spent_on_them = row["tasks"] - row["done"], row["steps"] - row["done_steps"]
    if row["done"] and (typical := left * row["done_steps"] / row["done"]) > spent_on_them:
        return typical - spent_on_them
    return max(left * row["task_budget"] - spent_on_them, 0)
