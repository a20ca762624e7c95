"""Steps trained per second: the whole cluster against its peers, in turns on the same cores."""

import argparse
import time
from functools import partial
from statistics import median
from typing import Any

from benchmarks.cells import Cells, hardware
from benchmarks.common import PeakMemory, cluster_processes, fresh_cluster, metrics
from benchmarks.limits import limits
from benchmarks.peer_runs import PACKAGES, install, run_peer
from benchmarks.workloads import WORKLOADS, Workload
from levelfleet import Client
from levelfleet.networks.devices import cpu_has_bfloat16

PRECISIONS = ("float32", "auto") if cpu_has_bfloat16() else ("float32",)


def run_levelfleet(client: Client, workload: Workload, precision: str) -> dict[str, Any]:
    job, memory = client.submit(workload.spec(precision)), PeakMemory(cluster_processes(client)[0])
    rate = None
    while not rate:
        time.sleep(0.5)
        memory.sample()
        status = job.status()
        assert not status.done, status.error
        rows = metrics(status) if status.steps else []
        rate = workload.rate([(row["time"], int(row["steps"])) for row in rows])
    phases = {phase.name: round(phase.microseconds_per_step) for phase in job.profile().phases}
    job.cancel()
    return {"steps_per_second": rate, "peak_gb": memory.peak, "microseconds_per_step": phases}


def one_round(workload: Workload) -> dict[str, Any]:
    """One cell, so that a ratio never compares two different runs."""
    first, second = workload.peers
    results = {first: run_peer(first, workload)}
    with fresh_cluster() as client:
        results |= {name: run_levelfleet(client, workload, name) for name in PRECISIONS}
    return results | {second: run_peer(second, workload)}


def show(workload: Workload, rounds: list[dict[str, Any]], limit: dict[str, float]) -> None:
    def rates(name: str) -> list[float]:
        return [results[name]["steps_per_second"] or 0 for results in rounds]

    fastest = [max(pair) for pair in zip(*map(rates, workload.peers), strict=True)]
    targets = dict(zip(PRECISIONS, workload.targets, strict=False))
    print(f"\n{workload.name}: {limit['mflop_per_step']:.0f} MFLOP a step, ", end="")
    print(f"and {limit['env_microseconds']:.0f} microseconds in the env")
    for name in (*workload.peers, *PRECISIONS):
        peak = max(results[name]["peak_gb"] for results in rounds)
        line = f"  {name:18}{median(rates(name)):7,.0f} steps/s {peak:5.1f} GB"
        if name in targets:
            ratios = [ours / theirs for ours, theirs in zip(rates(name), fastest, strict=True)]
            line += f"  {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            line += f", target {targets[name]}x; {median(rates(name)) / limit[name]:.0%} of the "
            line += f"limit at {limit[f'{name}_gflops']:.0f} GFLOP/s"
        elif not all(rates(name)):
            line += "  (0 in a round that met the memory cap or the time limit)"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    cells, numbers = Cells("speed"), range(1, parser.parse_args().rounds + 1)
    for peer in PACKAGES:
        install(peer)
    for number in numbers:
        for workload in WORKLOADS:
            cells.get(f"{workload.name}, round {number}", partial(one_round, workload))
    print(f"On {hardware()}. Rows float32 and auto are Levelfleet; ratios are to the faster peer.")
    for workload in WORKLOADS:
        limit = cells.get(
            f"{workload.name}, limit", partial(limits, workload, "auto" in PRECISIONS)
        )
        show(workload, [cells.done[f"{workload.name}, round {n}"] for n in numbers], limit)


if __name__ == "__main__":
    main()
