"""What a cluster costs beyond its simulator and its network: CPU time, and memory.

To measure another checkout, put its `services` folder on PYTHONPATH and give a --label.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import numpy as np
import psutil

from benchmarks.cells import HERE, Cells
from benchmarks.common import cluster_processes, cpu_seconds, fresh_cluster, memory_gb
from benchmarks.thin_network import ENTRY_POINTS
from levelfleet import Job

GAMES = ("starpilot", "bigfish", "coinrun")
SLOTS, UPDATE = 64, 64 * 256
TURNS, CLUSTER_SECONDS, BARE_SECONDS = 24, 1.0, 0.3
EXAMPLE = HERE.parent / "examples/starpilot-ppo.yaml"
# Each plays rollouts of its default size, and learns from them as little as it can.
ONE_EPOCH = {"epochs": 1}
AGENTS = [
    ("ppo", ONE_EPOCH), ("appo", ONE_EPOCH), ("impala", {}), ("a2c", {}),
    ("ppg", {}), ("daac", {"value_epochs": 1}), ("dqn", {}), ("reptile", ONE_EPOCH),
    ("es", {}), ("ppo_rnd", ONE_EPOCH), ("ppo_diayn", ONE_EPOCH), ("ppo_curl", ONE_EPOCH),
    ("ppo_ctrl", ONE_EPOCH), ("ppo_goal", ONE_EPOCH), ("ppo_bisimulation", ONE_EPOCH),
    ("drac", ONE_EPOCH),
]  # fmt: skip


class BareSimulator:
    """Stock Procgen with random actions, on one core."""

    def __init__(self, game: str) -> None:
        from procgen import ProcgenGym3Env

        options = {"distribution_mode": "easy", "num_levels": 200, "rand_seed": 0}
        self._env = ProcgenGym3Env(SLOTS, game, num_threads=0, **options)
        self._rng, self.seconds, self.steps = np.random.default_rng(0), 0.0, 0

    def run(self, seconds: float) -> None:
        began = time.thread_time()
        while (spent := time.thread_time() - began) < seconds:
            self._env.act(self._rng.integers(15, size=SLOTS, dtype=np.int32))
            self._env.observe()
            self.steps += SLOTS
        self.seconds += spent


@contextmanager
def suspended(processes: list[psutil.Process]) -> Iterator[None]:
    with ExitStack() as stack:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                stack.callback(process.resume)
        yield


def after(job: Job, steps: int) -> int:
    """Waits until the job has trained on so many steps."""
    for status in job.watch():
        assert not status.done, status.error
        if status.steps >= steps:
            break
    return status.steps


def step_cost(game: str) -> dict[str, float]:
    """In microseconds of CPU time. A shared machine's speed drifts, so the two take turns."""
    env = {"id": f"procgen/{game}", "mode": "easy", "levels": "0-199"}
    spec = {"env": env, "algorithm": ONE_EPOCH, "network": "thin", "steps": "100M"}
    bare = BareSimulator(game)
    with fresh_cluster(ENTRY_POINTS) as client:
        job = client.submit(spec)
        after(job, UPDATE)
        processes, first = cluster_processes(client), after(job, job.status().steps + UPDATE)
        before = cpu_seconds(processes)
        for _ in range(TURNS):
            time.sleep(CLUSTER_SECONDS)
            with suspended(processes):
                bare.run(BARE_SECONDS)
        last = after(job, job.status().steps + UPDATE)  # it ends as it began, just after an update
        cluster = (cpu_seconds(processes) - before) / (last - first)
        job.cancel()
    simulator = bare.seconds / bare.steps
    return {
        "cluster": round(1e6 * cluster, 1),
        "simulator": round(1e6 * simulator, 1),
        "ratio": round(cluster / simulator, 2),
    }


def peak_memory() -> dict[str, float]:
    """PSS in GB, of the whole cluster and of each role at that moment."""
    peak = {"cluster": 0.0}
    with fresh_cluster() as client:
        job = client.submit(EXAMPLE, {"steps": 2 * UPDATE})
        while not (status := job.status()).done:
            roles, now = {worker.pid: worker.role for worker in status.workers}, {}
            for process in cluster_processes(client):
                for name in ("cluster", roles.get(process.pid, "the rest")):
                    now[name] = now.get(name, 0) + memory_gb([process])["pss"]
            peak = max(peak, now, key=lambda found: found["cluster"])
            time.sleep(0.25)
        job.wait()
    return {name: round(gb, 2) for name, gb in peak.items()}


def warm_workers() -> dict[str, list[float]]:
    """RSS in GB of the largest worker of each role, a second after each job has ended."""
    sizes: dict[str, list[float]] = {"actor": [], "learner": []}
    roles = {}
    with fresh_cluster() as client:
        for name, options in AGENTS:
            job = client.submit(EXAMPLE, {"algorithm": {"name": name} | options, "steps": 1})
            for status in job.watch():
                roles |= {worker.pid: worker.role for worker in status.workers if worker.pid}
            job.wait()
            time.sleep(1)
            for role, found in sizes.items():
                workers = [psutil.Process(pid) for pid in roles if roles[pid] == role]
                found.append(round(max(memory_gb([each])["rss"] for each in workers), 2))
            print(f"after {name}: { {role: found[-1] for role, found in sizes.items()} }")
    return sizes


def main() -> None:
    measures = {game: partial(step_cost, game) for game in GAMES}
    measures |= {"peak": peak_memory, "warm": warm_workers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--label", default="current", help="The name of the code that is measured.")
    parser.add_argument("--only", nargs="+", choices=list(measures), default=list(measures))
    arguments, cells = parser.parse_args(), Cells("overhead")
    for name in arguments.only:
        print(f"{name}: {cells.get(f'{arguments.label}: {name}', measures[name])}", flush=True)


if __name__ == "__main__":
    main()
