"""Seconds until a command answers, and until a job has trained on its first steps."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.cells import HERE, Cells
from benchmarks.common import fresh_cluster, metrics

LEVELFLEET = [sys.executable, "-m", "levelfleet"]
# The default envs and a real network, with a first update so short that it marks the first step.
SPEC = {
    "env": "procgen/starpilot",
    "network": "nature",
    "algorithm": {"rollout": 2, "epochs": 1, "minibatches": 1},
    "steps": 1,
}


def command(*arguments: object) -> float:
    began = time.perf_counter()
    subprocess.run([*LEVELFLEET, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - began


def cold_run() -> float:
    with tempfile.TemporaryDirectory() as home:
        Path(home, "spec.json").write_text(json.dumps(SPEC))
        began = time.time()
        command("run", Path(home, "spec.json"), "--home", home)
        (path,) = Path(home).glob("jobs/*/metrics.jsonl")
        return json.loads(path.read_text())["time"] - began


def warm_jobs() -> list[float]:
    """The first is the cluster's first job, once it has been idle for a while."""
    with fresh_cluster() as client:
        time.sleep(20)
        return [-time.time() + metrics(client.submit(SPEC).wait())[0]["time"] for _ in range(3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--label", default="current", help="The name of the code that is measured.")
    label = parser.parse_args().label
    cells, example = Cells("start_up"), min((HERE.parent / "examples").glob("*.yaml"))
    for name, measure in {
        "--help": lambda: [command("--help") for _ in range(5)],
        "validate": lambda: [command("validate", example) for _ in range(5)],
        "first step, warm": warm_jobs,
        "first step, cold": lambda: [cold_run() for _ in range(3)],
    }.items():
        seconds = cells.get(f"{label}: {name}", measure)
        print(f"{name}: median {median(seconds):.2f} s, worst {max(seconds):.2f} s", flush=True)


if __name__ == "__main__":
    main()
