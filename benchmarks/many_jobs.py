"""Listing and deleting in a home of 5,000 jobs that have ended, with a cluster and without.

Each job is submitted, and then given the files and records of a real one. None is in a pipeline,
so each has its own row. Commands are timed whole, as processes of their own.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import psutil

from benchmarks.cells import Cells
from benchmarks.common import cluster_processes, cpu_seconds
from benchmarks.monitoring import fetch
from levelfleet import Client, list_jobs, open_job
from levelfleet.client.serial import SerialRunner
from levelfleet.store.home import Home

JOBS, DELETED, REPEATS = 5000, 200, 5
TRAIN = {
    "env": "gym/CartPole-v1",
    "algorithm": {"envs": 2, "rollout": 8, "minibatches": 1},
    "steps": 32,
    "milestones": [16],
    "evaluation": {"episodes": 20},
    "tags": ["paper"],
}


def fill(home: Path) -> None:
    """All the jobs share a snapshot of code, whose upload each deletion has to account for."""
    (code := home.with_name("idea.py")).write_text("WIDTH = 1\n")
    with SerialRunner.open(Home(home)) as runner:
        lifecycle, spec = runner.lifecycle, runner.prepare(TRAIN | {"code": str(code)})
        real = lifecycle.job(runner.run(lifecycle.submit(spec), lambda status: None).id)
        tasks, episodes = real.tasks.where(), list(real.episodes.rows())
        copy = partial(shutil.copytree, copy_function=os.link, dirs_exist_ok=True)
        own = shutil.ignore_patterns("spec.json", "status.json", "code.*")
        for number in range(1, JOBS):
            with lifecycle.store.transaction():
                named = spec.model_copy(update={"name": f"run {number}"})
                job = lifecycle.job(lifecycle.submit(named))
                copy(real.folder, job.folder, ignore=own)
                job.tasks.clear()
                for table, rows in (("tasks", tasks), ("episodes", episodes)):
                    for row in rows:
                        columns = {name: value for name, value in dict(row).items() if name != "id"}
                        lifecycle.store.insert(table, **columns | {"job_id": job.id})
                lifecycle.cancel(job.id)  # it has nothing left to do, so it succeeds


def timed(work: Callable[[], object], others: list[psutil.Process], repeats: int) -> list[float]:
    """Medians of seconds on the clock, and of CPU seconds here, in commands and in `others`."""
    processes, found = [psutil.Process(), *others], []
    for _ in range(repeats):
        used, began = cpu_seconds(processes), time.perf_counter()
        work()
        found.append((time.perf_counter() - began, cpu_seconds(processes) - used))
    return [round(median(column), 2) for column in zip(*found, strict=True)]


def measure(home: Path, client: Client | None) -> Iterator[tuple[str, object]]:
    def command(*arguments: str) -> None:
        line = [sys.executable, "-m", "levelfleet", *arguments, "--home", str(home)]
        subprocess.run(line, check=True, capture_output=True)

    def delete_each() -> None:
        for job_id in islice(ids, DELETED):
            (client.job(job_id) if client else open_job(job_id, home)).delete()

    def wait_for_space() -> None:
        while any(home.glob("trash/*")):
            time.sleep(0.05)

    processes = cluster_processes(client) if client else []
    others = [p for p in processes if "levelfleet.cluster.coordinator" in p.cmdline()]
    ids = (job.id for job in list_jobs(home, state="succeeded"))
    yield "load", round(os.getloadavg()[0], 1)
    for line in ("jobs", "jobs --json", "jobs --tag paper --game CartPole-v1"):
        yield line, timed(partial(command, *line.split()), others, REPEATS)
    if client:
        yield "overview", timed(partial(fetch, client, "/"), others, REPEATS)
    yield "delete ID...", timed(lambda: command("delete", *islice(ids, DELETED)), others, 1)
    yield "until the command's space is free", timed(wait_for_space, others, 1)
    yield "a loop of delete()", timed(delete_each, others, 1)
    yield "until the loop's space is free", timed(wait_for_space, others, 1)


def in_a_copy(home: Path, has_cluster: bool) -> dict[str, object]:
    with tempfile.TemporaryDirectory(dir=home.parent) as folder:
        shutil.copytree(home / "uploads", (copy := Path(folder)) / "uploads")
        shutil.copy(home / "jobs.sqlite", copy)
        for number, job in enumerate(list_jobs(home)):  # a link would be quicker to delete
            how = shutil.copy if number < 2 * DELETED else os.link
            shutil.copytree(job.folder, copy / "jobs" / job.id, copy_function=how)
        os.sync()
        if not has_cluster:
            return dict(measure(copy, None))
        began = time.perf_counter()
        with Client.local(copy) as client:
            start_up = round(time.perf_counter() - began, 1)
            time.sleep(10)  # until its workers have warmed up
            return {"start-up": start_up} | dict(measure(copy, client))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, help="Keeps the filled home here, to use it again.")
    kept, cells = parser.parse_args().home, Cells("many_jobs")
    with tempfile.TemporaryDirectory() as folder:
        if not (home := kept or Path(folder, "home")).exists():
            fill(home)
        for name, has_cluster in (("no cluster", False), ("cluster", True)):
            print(name, cells.get(name, partial(in_a_copy, home, has_cluster)))


if __name__ == "__main__":
    main()
