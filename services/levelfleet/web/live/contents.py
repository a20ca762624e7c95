"""Gathers what the live page's templates show."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from levelfleet.coordinator.profiles import profile_job
from levelfleet.coordinator.scheduling.scheduler import Scheduler
from levelfleet.coordinator.views import describe_job, describe_jobs
from levelfleet.core.errors import BadInput
from levelfleet.jobs.kind import kind_for
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.jobs import ENDED, Store
from levelfleet.transport.status import job_status
from levelfleet.transport.v1 import jobs_pb2
from levelfleet.web.charts import Run, diagnostic_charts, job_charts, method_charts
from levelfleet.web.level_grid import grid_of, tiles_of

_MOST_JOBS, _MOST_FAULTS, _MOST_ROWS, _MOST_PROFILES = 100, 10, 150, 10
_MOST_LINES = 100


class _Page(NamedTuple):
    jobs: list[JobStatus]
    total: int
    start: int
    number: int
    last: int


def overview(store: Store, scheduler: Scheduler, query: Mapping[str, str]) -> dict[str, Any]:
    jobs = [job for job in describe_jobs(store, scheduler.activities()) if not job.pipeline]
    lists = {
        "running": [job for job in jobs if job.state == "running"],
        "queued": sorted((j for j in jobs if j.state == "queued"), key=lambda j: -j.priority),
        "ended": sorted((j for j in jobs if j.state in ENDED), key=lambda j: -j.finished_at),
    }
    pages = {name: _page_of(listed, query.get(name, "")) for name, listed in lists.items()}
    profiles = {job.id: _profile(store, job) for job in pages["running"].jobs[:_MOST_PROFILES]}
    return pages | {
        "steps_per_second": sum(job.steps_per_second for job in lists["running"]),
        "bottlenecks": {job_id: found.bottleneck for job_id, found in profiles.items() if found},
        "workers": _workers(scheduler),
        "faults": store.faults(None, _MOST_FAULTS),
    }


def _page_of(jobs: list[jobs_pb2.Job], wanted: str) -> _Page:
    last = max(math.ceil(len(jobs) / _MOST_JOBS), 1)
    number = min(max(int(wanted[:9]), 1), last) if wanted[:9].isdecimal() else 1
    shown = jobs[(start := (number - 1) * _MOST_JOBS) : start + _MOST_JOBS]
    return _Page(list(map(job_status, shown)), len(jobs), start, number, last)


def job(
    store: Store, scheduler: Scheduler, job_id: str, query: Mapping[str, str], can_film: bool
) -> dict[str, Any]:
    stored = store.job(job_id)
    status = job_status(describe_job(stored, scheduler.activities(), details=True))
    rows = stored.task_folder().metrics.sample(_MOST_ROWS)
    episodes = stored.episodes.rows(status.scores[-1].steps) if status.scores else ()
    tiles = tiles_of(status, stored.spec, episodes)
    state, page, colour = query.get("state", ""), query.get("page", "")[:9], query.get("colour", "")
    names = {worker.name for worker in status.workers}
    grid = grid_of(tiles, state, int(page) if page.isdecimal() else 1, colour)
    levels = [tile.level for tile in grid.tiles] if can_film and not status.untrusted else []
    return {
        "job": status,
        "charts": job_charts(status, rows) + method_charts(_runs(store, status)),
        "diagnostics": diagnostic_charts(rows),
        "grid": grid,
        "playable": set(filter(kind_for(stored).can_show, levels) if levels else ()),
        "colour": colour,
        "profile": _profile(store, status) if status.state == "running" else None,
        "workers": [each for each in _workers(scheduler) if each[0].name in names],
        "faults": store.faults(job_id, _MOST_FAULTS),
        "log": stored.last_log_lines(_MOST_LINES),
        "most_lines": _MOST_LINES,
    }


def _runs(store: Store, pipeline: JobStatus) -> list[Run]:
    return [
        Run(child, stored.task_folder().metrics.sample(_MOST_ROWS // 3), spec)
        for child in pipeline.jobs
        if not (pipeline.trials or child.trials)
        and isinstance(spec := (stored := store.job(child.id)).spec, TrainingSpec)
    ]


def _profile(store: Store, job: JobStatus) -> jobs_pb2.Profile | None:
    with suppress(BadInput):
        if isinstance((stored := store.job(job.id)).spec, TrainingSpec):
            return profile_job(stored)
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
