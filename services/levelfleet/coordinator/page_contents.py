"""Gathers what the live page's templates show."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from levelfleet.coordinator.ledger import Ledger
from levelfleet.coordinator.profiles import profile_job
from levelfleet.coordinator.scheduler import Scheduler
from levelfleet.coordinator.views import describe_job, describe_jobs
from levelfleet.errors import BadInput
from levelfleet.pages.charts import Run, diagnostic_charts, job_charts, method_charts
from levelfleet.pages.level_grid import grid_of, tiles_of
from levelfleet.spec import TrainingSpec
from levelfleet.status import JobStatus, job_status
from levelfleet.transport.v1 import jobs_pb2

_MOST_JOBS, _MOST_FAULTS, _MOST_ROWS, _MOST_PROFILES = 100, 10, 150, 10


def overview(ledger: Ledger, scheduler: Scheduler) -> dict[str, Any]:
    jobs = [job_status(j) for j in describe_jobs(ledger, scheduler.activities()) if not j.pipeline]
    running = [job for job in jobs if job.state == "running"]
    profiles = {job.id: _profile(ledger, job) for job in running[:_MOST_PROFILES]}
    return {
        "running": running,
        "queued": sorted((j for j in jobs if j.state == "queued"), key=lambda j: -j.priority),
        "ended": sorted((j for j in jobs if j.done), key=lambda j: -(j.finished_at or 0)),
        "most": _MOST_JOBS,
        "bottlenecks": {job_id: found.bottleneck for job_id, found in profiles.items() if found},
        "workers": _workers(scheduler),
        "faults": _faults(ledger, None),
    }


def job(
    ledger: Ledger, scheduler: Scheduler, job_id: str, query: Mapping[str, str]
) -> dict[str, Any]:
    status = job_status(describe_job(ledger, job_id, scheduler.activities(), details=True))
    rows = ledger.folder(job_id, None).metrics.sample(_MOST_ROWS)
    sql = "SELECT * FROM episodes WHERE job_id = ? AND steps = ?"
    episodes = ledger.store.run(sql, job_id, status.scores[-1].steps) if status.scores else ()
    tiles = tiles_of(status, ledger.spec(job_id), episodes)
    page, colour = query.get("page", "")[:9], query.get("colour", "")
    names = {worker.name for worker in status.workers}
    return {
        "job": status,
        "charts": job_charts(status, rows) + method_charts(_runs(ledger, status)),
        "diagnostics": diagnostic_charts(rows),
        "grid": grid_of(
            tiles, query.get("state", ""), int(page) if page.isdecimal() else 1, colour
        ),
        "colour": colour,
        "profile": _profile(ledger, status),
        "workers": [each for each in _workers(scheduler) if each[0].name in names],
        "faults": _faults(ledger, job_id),
    }


def _runs(ledger: Ledger, pipeline: JobStatus) -> list[Run]:
    return [
        Run(member, ledger.folder(member.id, None).metrics.sample(_MOST_ROWS // 3), spec)
        for member in pipeline.jobs
        if isinstance(spec := ledger.spec(member.id), TrainingSpec)
    ]


def _profile(ledger: Ledger, job: JobStatus) -> jobs_pb2.Profile | None:
    with suppress(BadInput):
        return profile_job(ledger, job.id) if job.kind in ("train", "experts") else None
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


def _faults(ledger: Ledger, job_id: str | None) -> list[Any]:
    sql = """SELECT time, severity, message, job_id, name
             FROM logs INDEXED BY faults JOIN jobs ON id = job_id
             WHERE severity != 'info' AND (?1 ISNULL OR id = ?1 OR pipeline_id = ?1)
             ORDER BY number DESC LIMIT ?2"""
    return ledger.store.run(sql, job_id, _MOST_FAULTS).fetchall()
