"""Starts clusters for the benchmarks, and measures them."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.cells import HERE
from levelfleet import Client, JobStatus
from levelfleet.client.serial import SerialRunner
from levelfleet.spec import registry
from levelfleet.store.home import Home


@contextmanager
def fresh_cluster(entry_points: str = "") -> Iterator[Client]:
    """`entry_points` may name plug-ins in `benchmarks`, in the form of an entry_points.txt."""
    with (
        plug_ins(entry_points) if entry_points else nullcontext(),
        tempfile.TemporaryDirectory() as home,
        Client.local(home) as client,
    ):
        yield client


@contextmanager
def plug_ins(entry_points: str) -> Iterator[None]:
    """Makes them known to this process and to those it starts, as if they were installed."""
    with tempfile.TemporaryDirectory() as folder:
        (package := Path(folder, "benchmarks-0.dist-info")).mkdir()
        (package / "METADATA").write_text("Name: benchmarks\nVersion: 0\n")
        (package / "entry_points.txt").write_text(entry_points)
        paths = filter(None, (os.environ.get("PYTHONPATH"), folder, str(HERE.parent)))
        with (
            patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)),
            patch.object(sys, "path", [*sys.path, folder]),
        ):
            registry.entry_points.cache_clear()
            try:
                yield
            finally:
                registry.entry_points.cache_clear()


def run_or_go_on(name: str, spec: dict[str, Any]) -> JobStatus:
    """Serially, in a home under `.work` that is kept, so that a run that was stopped goes on."""
    with SerialRunner.open(Home(HERE / ".work" / name)) as runner:
        begun = [folder.name for folder in (runner.lifecycle.store.home / "jobs").glob("*")]
        job = begun[0] if begun else runner.submit(spec)
        if runner.status(job).state in ("cancelled", "failed"):
            runner.resume(job, {})
        status = runner.run(job, lambda status: None)
    assert status.state == "succeeded", status.error
    return status


def cluster_processes(client: Client) -> list[psutil.Process]:
    info = Home(client.home).cluster()
    assert info
    supervisor = psutil.Process(info.pid)
    return [supervisor, *supervisor.children(recursive=True)]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """User and system time, with that of their children that have ended."""
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def memory_gb(processes: list[psutil.Process]) -> dict[str, float]:
    """PSS counts a shared page once in all; RSS counts it once for each process that maps it."""
    totals = {"pss": 0.0, "rss": 0.0}
    for process in processes:
        with suppress(psutil.Error):
            info = process.memory_full_info()
            totals = {kind: total + getattr(info, kind) / 1e9 for kind, total in totals.items()}
    return totals


class PeakMemory:
    """Of a process and its descendants, as PSS in GB. Reading it costs CPU, so that is rare."""

    def __init__(self, root: psutil.Process) -> None:
        self._root, self._due, self.peak = root, 0.0, 0.0

    def sample(self) -> float:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + 4
            with suppress(psutil.Error):
                family = [self._root, *self._root.children(recursive=True)]
                self.peak = max(self.peak, memory_gb(family)["pss"])
        return self.peak


def mean_and_error(job: JobStatus) -> dict[str, float]:
    """The return in its one score, and the standard error of that."""
    (score,) = job.scores
    error = score.deviation / score.episodes**0.5
    return {"return": round(score.mean, 2), "error": round(error, 2)}


def metrics(job: JobStatus) -> list[dict[str, float]]:
    with Path(job.folder, "metrics.jsonl").open() as lines:
        return [json.loads(line) for line in lines]
