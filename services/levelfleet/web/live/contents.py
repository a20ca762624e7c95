"""Gathers what the live page's templates show."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.coordinator.profiles import profile_job
from levelfleet.coordinator.scheduling.scheduler import Scheduler
from levelfleet.coordinator.views import describe_job, describe_jobs
from levelfleet.core.errors import BadInput
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.training import TrainingSpec
from levelfleet.transport.status import job_status
from levelfleet.transport.v1 import jobs_pb2
from levelfleet.web.charts import Run, diagnostic_charts, job_charts, method_charts
from levelfleet.web.level_grid import grid_of, tiles_of

_MOST_JOBS, _MOST_FAULTS, _MOST_ROWS, _MOST_PROFILES = 100, 10, 150, 10


def overview(lifecycle: Lifecycle, scheduler: Scheduler) -> dict[str, Any]:
    jobs = [
        job_status(j) for j in describe_jobs(lifecycle, scheduler.activities()) if not j.pipeline
    ]
    running = [job for job in jobs if job.state == "running"]
    profiles = {job.id: _profile(lifecycle, job) for job in running[:_MOST_PROFILES]}
    return {
        "running": running,
        "queued": sorted((j for j in jobs if j.state == "queued"), key=lambda j: -j.priority),
        "ended": sorted((j for j in jobs if j.done), key=lambda j: -(j.finished_at or 0)),
        "most": _MOST_JOBS,
        "bottlenecks": {job_id: found.bottleneck for job_id, found in profiles.items() if found},
        "workers": _workers(scheduler),
        "faults": _faults(lifecycle, None),
    }


def job(
    lifecycle: Lifecycle, scheduler: Scheduler, job_id: str, query: Mapping[str, str]
) -> dict[str, Any]:
    status = job_status(describe_job(lifecycle, job_id, scheduler.activities(), details=True))
    rows = lifecycle.folder(job_id, None).metrics.sample(_MOST_ROWS)
    sql = "SELECT * FROM episodes WHERE job_id = ? AND steps = ?"
    episodes = lifecycle.store.run(sql, job_id, status.scores[-1].steps) if status.scores else ()
    tiles = tiles_of(status, lifecycle.spec(job_id), episodes)
    page, colour = query.get("page", "")[:9], query.get("colour", "")
    names = {worker.name for worker in status.workers}
    return {
        "job": status,
        "charts": job_charts(status, rows) + method_charts(_runs(lifecycle, status)),
        "diagnostics": diagnostic_charts(rows),
        "grid": grid_of(
            tiles, query.get("state", ""), int(page) if page.isdecimal() else 1, colour
        ),
        "colour": colour,
        "profile": _profile(lifecycle, status),
        "workers": [each for each in _workers(scheduler) if each[0].name in names],
        "faults": _faults(lifecycle, job_id),
    }


def _runs(lifecycle: Lifecycle, pipeline: JobStatus) -> list[Run]:
    return [
        Run(member, lifecycle.folder(member.id, None).metrics.sample(_MOST_ROWS // 3), spec)
        for member in pipeline.jobs
        if isinstance(spec := lifecycle.spec(member.id), TrainingSpec)
    ]


def _profile(lifecycle: Lifecycle, job: JobStatus) -> jobs_pb2.Profile | None:
    with suppress(BadInput):
        return (
            profile_job(lifecycle, job.id)
            if isinstance(lifecycle.spec(job.id), TrainingSpec)
            else None
        )
    return None


def _workers(scheduler: Scheduler) -> list[Any]:
    """Each with its attempt, unless it is idle, and its device."""
    workers = sorted(scheduler.pool.workers.values(), key=lambda w: (w.node.host, w.role))
    return [
        (w, group.attempt, group.device_in_use(w))
        if (group := scheduler.group_of(w))
        else (w, None, w.gpu.name if w.gpu else "cpu")
        for w in workers
    ]


def _faults(lifecycle: Lifecycle, job_id: str | None) -> list[Any]:
    sql = """SELECT time, severity, message, job_id, name
             FROM logs INDEXED BY faults JOIN jobs ON id = job_id
             WHERE severity != 'info' AND (?1 ISNULL OR id = ?1 OR pipeline_id = ?1)
             ORDER BY number DESC LIMIT ?2"""
    return lifecycle.store.run(sql, job_id, _MOST_FAULTS).fetchall()
