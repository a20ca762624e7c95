"""Learning curves of the fastest path (bfloat16 on actors and learner) beside those of float32.

Synchronous PPO with its preset, on starpilot (easy, 200 levels) with the Nature network.
"""

import argparse
from functools import partial
from statistics import fmean

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.cells import HERE, Cells
from benchmarks.common import fresh_cluster, metrics
from levelfleet import Client

SPEC = {"env": "procgen/starpilot", "network": "nature", "steps": "500k"}
SEEDS = (0, 1, 2)
COLOURS = {"float32": "tab:blue", "bfloat16": "tab:orange"}
LAST_UPDATES = 6


def train(client: Client, precision: str, seed: int) -> dict[str, list[float]]:
    rows = metrics(client.submit(SPEC | {"precision": precision, "seed": seed}).wait())
    names = ("steps", "episode_return", "entropy", "explained_variance")
    return {name: [round(row[name], 3) for row in rows] for name in names}


def plot(runs: dict[str, list[dict[str, list[float]]]]) -> None:
    figure, panels = plt.subplots(1, 3, figsize=(10.2, 2.8))
    for panel, name in zip(
        panels, ("episode_return", "entropy", "explained_variance"), strict=True
    ):
        for precision, seeds in runs.items():
            steps, curves = np.array(seeds[0]["steps"]) / 1000, np.array([s[name] for s in seeds])
            colour = COLOURS[precision]
            panel.plot(steps, curves.mean(axis=0), color=colour, label=precision)
            panel.fill_between(steps, curves.min(0), curves.max(0), color=colour, alpha=0.2, lw=0)
        panel.set(title=name.replace("_", " "), xlabel="thousand steps")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    figure.tight_layout()
    figure.savefig(HERE.parent / "docs/precision.png", dpi=110)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cells = Cells("precision")
    with fresh_cluster() as client:
        runs = {
            name: [cells.get(f"{name}, seed {s}", partial(train, client, name, s)) for s in SEEDS]
            for name in COLOURS
        }
    for precision, seeds in runs.items():
        finals = (f"{fmean(run['episode_return'][-LAST_UPDATES:]):.2f}" for run in seeds)
        print(f"{precision}: mean return over the last 100k steps, by seed: {', '.join(finals)}")
    plot(runs)


if __name__ == "__main__":
    main()
