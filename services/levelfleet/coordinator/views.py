"""A job as clients see it: what the store holds, and what is happening now."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import methodcaller
from statistics import fmean
from typing import Any

from levelfleet.coordinator.disk_use import bytes_in
from levelfleet.coordinator.timing import seconds_left
from levelfleet.core.errors import cause_of
from levelfleet.core.files import write_atomically
from levelfleet.core.layout import STATUS_NAME
from levelfleet.jobs.attempt import Attempt
from levelfleet.jobs.kind import JobKind, kind_class
from levelfleet.store.history import History
from levelfleet.store.jobs import Store, StoredJob
from levelfleet.store.origin import origin_of
from levelfleet.transport.status import dump_status, move_paths
from levelfleet.transport.v1 import jobs_pb2


@dataclass(frozen=True)
class Activity:
    """What is being done for a job at this moment."""

    attempts: Sequence[Attempt] = ()
    workers: Sequence[jobs_pb2.Worker] = ()
    waiting: str | None = None


Activities = Mapping[str, Activity]
_Kinds = Callable[[str], type[JobKind[Any]]]
_IDLE = Activity()
_INCOMPLETE = "its status is incomplete"


def describe_job(job: StoredJob, now: Activities, details: bool) -> jobs_pb2.Job:
    """`details` are the lists that can be long: experts, results, scores and a pipeline's jobs."""
    message, *below = _added_up(_summary(job.store, row, now) for row in job.store.totals(job.id))
    children = [each for each in below if each.pipeline == job.id]
    if details:
        for each in (message, *children):
            each.changes.extend(map(str, History(job.store.jobs_folder / each.id).changes))
            each.MergeFrom(jobs_pb2.Job(**origin_of(StoredJob(job.store, each.id))))
            _ask_its_kind(job.store, each, methodcaller("details", each is not message))
        message.jobs.extend(children)
    return message


def describe_jobs(store: Store, now: Activities) -> list[jobs_pb2.Job]:
    """Those that have ended are read as they were kept, with their own `disk_bytes`."""
    (kept, totals), jobs_folder = store.summaries(), str(store.jobs_folder)
    kinds = cache(kind_class)
    return _added_up(
        _moved(jobs_pb2.Job.FromString(summary), f"{jobs_folder}/{job_id}")
        if summary
        else _summary(store, totals[job_id], now, kinds)
        for job_id, summary in kept
    )


def keep_summaries(store: Store, job_id: str | None = None) -> None:
    """Of one job that has ended, or of all that lack one, so that a list need not look at them."""
    if not (rows := store.totals_to_keep(job_id)):
        return
    with store.transaction():
        for row in rows:
            job = _summary(store, row, {})
            if not any(warning.startswith(_INCOMPLETE) for warning in job.warnings):
                job.disk_bytes = bytes_in(job.folder)
                store.keep_summary(job.id, job.SerializeToString())


def write_status(job: StoredJob) -> None:
    """So that its folder can be read without the store."""
    status = dump_status(describe_job(job, {}, details=True))
    write_atomically(job.folder / STATUS_NAME, status, durable=False)


def _moved(job: jobs_pb2.Job, folder: str) -> jobs_pb2.Job:
    """Its home may have been moved or copied."""
    if job.folder != folder:
        move_paths(job, folder)
    return job


def _added_up(summaries: Iterable[jobs_pb2.Job]) -> list[jobs_pb2.Job]:
    jobs = {job.id: job for job in summaries}
    counted = {job.id for job in jobs.values() if job.tasks}  # by their own kind
    for job in sorted(jobs.values(), key=lambda job: job.pipeline not in counted):
        if pipeline := jobs.get(job.pipeline):
            if pipeline.id not in counted:
                pipeline.tasks += 1
                pipeline.tasks_done += job.HasField("finished_at")
                pipeline.budget += job.budget
            pipeline.steps += job.steps if job.budget else 0
            pipeline.steps_per_second += job.steps_per_second
            if job.workers or job.warnings:
                pipeline.workers.extend(w for w in job.workers if w not in pipeline.workers)
                pipeline.warnings.extend(w for w in job.warnings if w not in pipeline.warnings)
    return list(jobs.values())


def _summary(store: Store, row: Any, now: Activities, kinds: _Kinds = kind_class) -> jobs_pb2.Job:
    activity = now.get(row["id"], _IDLE)
    copied = (
        "id", "name", "kind", "env", "priority", "state", "error", "steps", "checkpoint_steps",
        "mean_return", "submitted_at", "started_at", "finished_at", "tasks", "method",
        "seconds_run",
    )  # fmt: skip
    job = jobs_pb2.Job(
        **{name: row[name] for name in copied},
        budget=float(row["task_budget"] * max(row["tasks"], 1)),
        warnings=json.loads(row["warnings"]),
        tags=json.loads(row["tags"]),
        games=json.loads(row["games"]),
        folder=f"{store.jobs_folder}/{row['id']}",
        workers=activity.workers,
        waiting=activity.waiting,
        steps_per_second=sum(attempt.steps_per_second for attempt in activity.attempts),
        tasks_done=row["done"],
        pipeline=row["pipeline_id"],
    )
    if row["held"] and job.state == "queued" and (awaited := store.job(job.id).awaited()):
        job.waiting = f"waiting for job {awaited[0].id}"
    if lags := [a.newest["policy_lag"] for a in activity.attempts if "policy_lag" in a.newest]:
        job.policy_lag = fmean(lags)
    if busy := activity.attempts and max(len(activity.attempts), len(activity.workers)):
        left = seconds_left(store.job(job.id), job.steps_per_second, busy)
        job.MergeFrom(jobs_pb2.Job(seconds_left=left))
    _ask_its_kind(store, job, methodcaller("summary", row), kinds)
    return job


def _ask_its_kind(
    store: Store, job: jobs_pb2.Job, ask: Callable[[JobKind[Any]], Any], kinds: _Kinds = kind_class
) -> None:
    """A job whose plug-in is faulty or gone is still listed, and can be cancelled and deleted."""
    try:
        job.MergeFrom(jobs_pb2.Job(**ask(kinds(job.kind)(StoredJob(store, job.id)))))
    except Exception as error:
        if (warning := f"{_INCOMPLETE}: {cause_of(error)}") not in job.warnings:
            job.warnings.append(warning)
