"""Kills a random process, again and again, while train and experts jobs run, with default timers.

Recovery is the time from a kill until both running jobs have again made progress, twice. Statuses
come twice a second, so a kill that disturbs nothing still counts as about a second.
"""

import argparse
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from safetensors.numpy import load_file

from benchmarks.cells import Cells
from benchmarks.common import cluster_processes, fresh_cluster
from levelfleet import Client, Job, JobStatus, run_serial

TRAIN = {
    "env": {"id": "procgen/bigfish", "levels": "0-9"},
    "network": {"name": "nature", "hidden": 64},
    "steps": 25_600,
    "checkpoint_every": 2,
}
SYNCHRONOUS = TRAIN | {"algorithm": {"name": "ppo", "envs": 8, "rollout": 32, "minibatches": 2}}
ASYNCHRONOUS = TRAIN | {"algorithm": {"name": "appo", "envs": 16, "batch_envs": 8}}
# What a process's command says, for each kind of victim.
VICTIMS = {
    "actor": "ray::LevelfleetActor",
    "learner": "ray::LevelfleetLearner",
    "coordinator": "levelfleet.cluster.coordinator",
    "redis": "redis-server",
    "Ray's head": "gcs/gcs_server",
    "Ray's raylet": "raylet/raylet",
}


def train_specs() -> Iterator[dict[str, Any]]:
    while True:
        yield from (SYNCHRONOUS, ASYNCHRONOUS)


def experts_specs() -> Iterator[dict[str, Any]]:
    for start in count(0, 4):
        env = {"id": "procgen/maze", "levels": {"start": start, "count": 4}}
        spec = {"kind": "experts", "env": env, "checkpoint_every": 2}
        yield spec | {"env": env | {"id": "procgen/miner"}}
        yield spec | {"algorithm": "ppo", "steps": "8k"}


class Workload:
    """Keeps one job of each kind going, and checks that no finished level changes."""

    def __init__(self, client: Client) -> None:
        self._client, self._specs = client, [train_specs(), experts_specs()]
        self.jobs: list[tuple[Job, dict[str, Any]]] = []
        self.levels: dict[tuple[str, int], int] = {}
        self._current = [self._submit(specs) for specs in self._specs]

    def _submit(self, specs: Iterator[dict[str, Any]]) -> Job:
        spec = next(specs)
        self.jobs.append((self._client.submit(spec), spec))
        return self.jobs[-1][0]

    def check_levels(self, status: JobStatus) -> None:
        for expert in status.experts:
            if expert.state == "succeeded" or (status.id, expert.level) in self.levels:
                written = Path(expert.policy or "").stat().st_mtime_ns
                assert expert.state == "succeeded"
                assert self.levels.setdefault((status.id, expert.level), written) == written

    def statuses(self) -> list[JobStatus]:
        found = [job.status() for job in self._current]
        for place, status in enumerate(found):
            self.check_levels(status)
            if status.done:
                self._current[place] = self._submit(self._specs[place])
        return found

    def wait_for_progress(self) -> None:
        before, advances = self.statuses(), [0, 0]
        while min(advances) < 2:
            time.sleep(0.1)
            now = self.statuses()
            for place, (old, new) in enumerate(zip(before, now, strict=True)):
                advances[place] += new.id == old.id and new.steps > old.steps
            before = now


def kill_one(client: Client, workload: Workload, choose: Callable[[Any], Any]) -> str:
    """Of workers, only those that serve a job are worth killing."""
    kind = choose(list(VICTIMS))
    while True:
        busy = {worker.pid for status in workload.statuses() for worker in status.workers}
        with suppress(psutil.Error, IndexError):
            named = [
                process
                for process in cluster_processes(client)
                if VICTIMS[kind] in " ".join(process.cmdline()[:3])
                and (process.pid in busy or kind not in ("actor", "learner"))
            ]
            choose(named).kill()
            return kind


def run(kills: int, seed: int) -> dict[str, Any]:
    rng, recoveries = random.Random(seed), defaultdict(list)
    with tempfile.TemporaryDirectory() as home:
        expected = load_file(run_serial(SYNCHRONOUS, home).policy or "")
    with fresh_cluster() as client:
        workload = Workload(client)
        workload.wait_for_progress()
        for number in range(1, kills + 1):
            time.sleep(rng.uniform(0, 4))
            kind = kill_one(client, workload, random.Random(rng.random()).choice)
            killed_at = time.monotonic()
            workload.wait_for_progress()
            recoveries[kind].append(round(time.monotonic() - killed_at, 1))
            print(f"kill {number}: {kind}, {recoveries[kind][-1]} s", flush=True)
        ends = [(job.wait(check=False), spec) for job, spec in workload.jobs]
        for status, _ in ends:
            workload.check_levels(status)
        synchronous = [load_file(end.policy or "") for end, spec in ends if spec is SYNCHRONOUS]
    return {
        "recovery_seconds": recoveries,
        "jobs": len(ends),
        "jobs_lost": [end.error for end, _ in ends if end.state != "succeeded"],
        "levels": len(workload.levels),
        "synchronous_jobs": len(synchronous),
        "with_undisturbed_weights": sum(
            all((weights[name] == expected[name]).all() for name in expected)
            for weights in synchronous
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    name = f"{options.kills} kills, seed {options.seed}"
    result = dict(Cells("chaos").get(name, lambda: run(options.kills, options.seed)))
    by_kind = result.pop("recovery_seconds")
    by_kind = by_kind | {"all": [seconds for times in by_kind.values() for seconds in times]}
    for kind, times in by_kind.items():
        print(f"{kind}: {len(times)} kills, median {median(times):.1f} s, worst {max(times):.1f} s")
    print(result)


if __name__ == "__main__":
    main()
