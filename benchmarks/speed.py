"""Steps trained per second: the whole cluster against its peers, in turns on the same cores."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import psutil

from benchmarks.cells import Cells, hardware
from benchmarks.common import PeakMemory, cluster_processes, fresh_cluster, metrics
from benchmarks.limits import limits
from benchmarks.peer_runs import PACKAGES, install, run_peer
from benchmarks.workloads import WORKLOADS, Workload
from levelfleet import Client
from levelfleet.policies.devices import cpu_has_bfloat16

MOST_STOLEN = 0.05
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


def run_other(services: str, workload: Workload) -> dict[str, Any]:
    """Another checkout's Levelfleet, in float32."""
    command = [sys.executable, "-m", "benchmarks.speed", "--alone", workload.name]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": services})
    return json.loads(printed)


def undisturbed(run: Callable[[], dict[str, Any]], tries: int) -> dict[str, Any]:
    """Runs again if the hypervisor took much of the cores away. The least disturbed run counts."""
    results: list[dict[str, Any]] = []
    while len(results) < tries and all(r["stolen"] > MOST_STOLEN for r in results):
        before, began = psutil.cpu_times().steal, time.monotonic()
        result = run()
        stolen = (psutil.cpu_times().steal - before) / (time.monotonic() - began)
        results.append(result | {"stolen": round(stolen / psutil.cpu_count(), 3)})
    return min(results, key=lambda result: result["stolen"])


def one_round(workload: Workload, tries: int, other: str | None) -> dict[str, Any]:
    """One cell, so that a ratio never compares two different runs."""
    first, second = workload.peers
    results = {first: undisturbed(partial(run_peer, first, workload), tries)}
    with fresh_cluster() as client:
        for name in PRECISIONS:
            results[name] = undisturbed(partial(run_levelfleet, client, workload, name), tries)
    if other:
        results["other checkout"] = undisturbed(partial(run_other, other, workload), tries)
    return results | {second: undisturbed(partial(run_peer, second, workload), tries)}


def show(workload: Workload, rounds: list[dict[str, Any]], limit: dict[str, float]) -> None:
    def rates(name: str) -> list[float]:
        return [results[name]["steps_per_second"] or 0 for results in rounds]

    fastest = [max(pair) for pair in zip(*map(rates, workload.peers), strict=True)]
    targets = dict(zip(PRECISIONS, workload.targets, strict=False))
    print(f"\n{workload.name}: {limit['mflop_per_step']:.0f} MFLOP a step, ", end="")
    print(f"and {limit['env_microseconds']:.0f} microseconds in the env")
    for name in rounds[0]:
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
    parser.add_argument("--tries", type=int, default=2, help="of a run that a busy host disturbs")
    parser.add_argument("--other", metavar="SERVICES", help="another checkout, to time as well")
    parser.add_argument(
        "--alone", metavar="WORKLOAD", help="times only Levelfleet, and stores none"
    )
    options = parser.parse_args()
    if options.alone:
        (workload,) = (each for each in WORKLOADS if each.name == options.alone)
        with fresh_cluster() as client:
            return print(json.dumps(run_levelfleet(client, workload, "float32")))
    cells, numbers = Cells("speed"), range(1, options.rounds + 1)
    for peer in PACKAGES:
        install(peer)
    for number in numbers:
        for workload in WORKLOADS:
            cells.get(
                f"{workload.name}, round {number}",
                partial(one_round, workload, options.tries, options.other),
            )
    runs = [run for name, cell in cells.done.items() if "round" in name for run in cell.values()]
    print(f"The host took at most {max(run['stolen'] for run in runs):.0%} of the cores in a run.")
    print(f"On {hardware()}. Rows float32 and auto are Levelfleet; ratios are to the faster peer.")
    for workload in WORKLOADS:
        limit = cells.get(
            f"{workload.name}, limit", partial(limits, workload, "auto" in PRECISIONS)
        )
        show(workload, [cells.done[f"{workload.name}, round {n}"] for n in numbers], limit)


if __name__ == "__main__":
    main()
