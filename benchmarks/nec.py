"""Trains `nec` on CartPole, and beside `dqn` on Q*bert, in one process with one thread.

A score is the mean return of the saved policy, which takes a random action once in a hundred.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.cells import HERE, Cells
from benchmarks.common import metrics
from levelfleet import run_serial

SEEDS = (0, 1, 2)
POLE = {"env": "gym/CartPole-v1", "steps": "30k", "evaluation": {"episodes": 20}}
GAME = {"env": "atari/qbert", "steps": "200k", "evaluation": {"episodes": 20}}
RUNS: dict[str, dict[str, Any]] = {
    "CartPole, nec": POLE | {"algorithm": "nec"},
    "Q*bert, nec": GAME | {"algorithm": "nec"},
    "Q*bert, dqn": GAME | {"algorithm": "dqn"},
}
CURVE_POINTS = 20


def train(spec: dict[str, Any], seed: int) -> dict[str, Any]:
    """Times include the evaluation. A curve's point is the mean of the episodes since the last."""
    began, cpu_began = time.monotonic(), time.process_time()
    with tempfile.TemporaryDirectory() as home:
        status = run_serial(spec | {"seed": seed, "resources": {"threads": 1}}, home)
        assert status.state == "succeeded", status.error
        rows = metrics(status)
    counts = np.diff([0, *(row["episodes"] for row in rows)])
    sums = counts * [row.get("episode_return", 0) for row in rows]
    spans = (s for s in np.array_split(np.arange(len(rows)), CURVE_POINTS) if counts[s].any())
    points = ((rows[s[-1]]["steps"], sums[s].sum() / counts[s].sum()) for s in spans)
    return {
        "score": round(status.scores[0].mean, 1),
        "steps": status.steps,
        "seconds": round(time.monotonic() - began),
        "cpu_seconds": round(time.process_time() - cpu_began),
        "load_average": round(os.getloadavg()[1], 1),
        "curve": " ".join(f"{steps}:{score:.1f}" for steps, score in points),
    }


def plot(results: dict[str, Any]) -> None:
    figure, panel = plt.subplots(figsize=(5.5, 3.2))
    for colour, name in enumerate(name for name in RUNS if RUNS[name]["env"] == GAME["env"]):
        label = name.partition(", ")[2]
        for result in filter(None, (results.get(f"{name}, seed {seed}") for seed in SEEDS)):
            steps, scores = np.array([p.split(":") for p in result["curve"].split()], float).T
            panel.plot(steps / 1000, scores, color=f"C{colour}", linewidth=1.2, label=label)
            label = ""
    panel.set(xlabel="thousand steps", ylabel="training return", xlim=(0, None), ylim=(0, None))
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    figure.tight_layout()
    figure.savefig(HERE.parent / "docs/nec.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="runs those whose name holds this")
    only, cells = parser.parse_args().only, Cells("nec")
    for seed in SEEDS:
        for run, spec in RUNS.items():
            if only in (name := f"{run}, seed {seed}"):
                result = cells.get(name, partial(train, spec, seed))
                print(f"{name}: {result['score']} in {result['seconds']} s", flush=True)
    if any(name.startswith("Q*bert") for name in cells.done):
        plot(cells.done)


if __name__ == "__main__":
    main()
