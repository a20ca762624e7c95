"""Learning curves of the fast path beside those of a plain float32 PPO, both on the cluster.

Starpilot (easy, 200 levels) with the Nature network, one epoch and rollouts of 64 steps. A CPU
that has bfloat16 gets a third set of curves.
"""

import argparse
from functools import partial
from statistics import fmean
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.cells import HERE, Cells
from benchmarks.common import fresh_cluster, metrics
from benchmarks.plain_ppo import ENTRY_POINTS
from levelfleet import Client
from levelfleet.policies.devices import cpu_has_bfloat16

SPEC = {
    "env": "procgen/starpilot",
    "algorithm": {"epochs": 1, "rollout": 64},
    "network": "nature",
    "steps": "500k",
}
PATHS = {
    "fast": {"precision": "float32"},
    "plain": {"precision": "float32", "algorithm.name": "plain_ppo", "network": "plain_nature"},
} | ({"fast, bfloat16": {"precision": "bfloat16"}} if cpu_has_bfloat16() else {})
SEEDS = (0, 1, 2)
CURVES = ("mean_return", "entropy", "explained_variance")
FIRST_STEP = 16_384  # by which some episodes have ended
LAST_UPDATES = 25


def train(client: Client, changes: dict[str, Any]) -> dict[str, list[float]]:
    rows = metrics(client.submit(SPEC, changes).wait())
    rows = [row for row in rows if row["steps"] >= FIRST_STEP]
    return {name: [round(row[name], 3) for row in rows] for name in ("steps", *CURVES)}


def plot(runs: dict[str, list[dict[str, list[float]]]]) -> None:
    figure, panels = plt.subplots(1, 3, figsize=(10.2, 2.8))
    for panel, name in zip(panels, CURVES, strict=True):
        for path, seeds in runs.items():
            steps, curves = np.array(seeds[0]["steps"]) / 1000, np.array([s[name] for s in seeds])
            (line,) = panel.plot(steps, curves.mean(axis=0), label=path)
            shade = {"color": line.get_color(), "alpha": 0.2, "lw": 0}
            panel.fill_between(steps, curves.min(axis=0), curves.max(axis=0), **shade)
        panel.set(title=name.replace("_", " "), xlabel="thousand steps")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    figure.tight_layout()
    figure.savefig(HERE.parent / "docs/fast-path.png", dpi=110)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cells, runs = Cells("fast_path"), {path: [] for path in PATHS}
    with fresh_cluster(ENTRY_POINTS) as client:
        for seed in SEEDS:
            for path, changes in PATHS.items():
                run = partial(train, client, changes | {"seed": seed})
                runs[path].append(cells.get(f"{path}, seed {seed}", run))
    for path, seeds in runs.items():
        finals = (f"{fmean(run['mean_return'][-LAST_UPDATES:]):.2f}" for run in seeds)
        print(f"{path}: mean return over the last 100k steps, by seed: {', '.join(finals)}")
    plot(runs)


if __name__ == "__main__":
    main()
