"""Starts clusters for the benchmarks, and measures them."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from levelfleet import Client, JobStatus
from levelfleet.cluster.home import Home


@contextmanager
def fresh_cluster() -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as home, Client.local(home) as client:
        yield client


def cluster_processes(client: Client) -> list[psutil.Process]:
    info = Home(client.home).cluster()
    assert info
    supervisor = psutil.Process(info.pid)
    return [supervisor, *supervisor.children(recursive=True)]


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


def metrics(job: JobStatus) -> list[dict[str, float]]:
    with Path(job.folder, "metrics.jsonl").open() as lines:
        return [json.loads(line) for line in lines]
