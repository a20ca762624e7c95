"""What the benchmarks share: stored cells, and measurements of a running cluster."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from levelfleet import Client, JobStatus
from levelfleet.cluster.home import Home
from levelfleet.files import write_json

HERE = Path(__file__).resolve().parent


class Cells:
    """Results by name, stored as each one finishes. Delete the file to measure again."""

    def __init__(self, benchmark: str) -> None:
        self._path = HERE / "results" / f"{benchmark}.json"
        self.done = json.loads(self._path.read_text())["cells"] if self._path.exists() else {}

    def get(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self.done:
            print(f"measuring {name}", flush=True)
            self.done[name] = measure()
            write_json(self._path, {"hardware": hardware(), "cells": self.done})
        return self.done[name]


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{psutil.cpu_count()} cores of {model}"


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


def metrics(job: JobStatus) -> list[dict[str, float]]:
    with Path(job.folder, "metrics.jsonl").open() as lines:
        return [json.loads(line) for line in lines]
