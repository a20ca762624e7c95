"""Default `ppo` on starpilot, over the band of OpenAI's three runs.

A serial run has the bits of a cluster's. One that was stopped goes on from its checkpoint.
"""

import argparse
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.cells import HERE, Cells
from benchmarks.common import metrics, run_or_go_on
from levelfleet.envs.procgen.published import EARLY_RETURNS, EARLY_WINDOWS

GAME, STEPS, TARGET = "starpilot", 1_000_000, 6.5
KEPT = ("steps", "mean_return", "entropy", "explained_variance")


def train() -> dict[str, Any]:
    rows = metrics(run_or_go_on("reference", {"env": f"procgen/{GAME}", "steps": STEPS}))
    return {key: " ".join(str(round(row[key], 3)) for row in rows) for key in KEPT}


def plot(steps: np.ndarray, returns: np.ndarray) -> None:
    shown = [
        (w, r) for w, r in zip(EARLY_WINDOWS, EARLY_RETURNS[GAME], strict=True) if w[0] < STEPS
    ]
    middles, (lows, highs) = [np.mean(w) / 1e6 for w, _ in shown], np.array([r for _, r in shown]).T
    figure, panel = plt.subplots(figsize=(5.2, 3.0))
    panel.fill_between(middles, lows, highs, color="0.75", label="OpenAI's three runs")
    panel.plot(steps / 1e6, returns, label="Levelfleet, seed 0")
    panel.set(xlabel="million steps", ylabel="return, last 100 episodes", xlim=(0, None))
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    figure.tight_layout()
    figure.savefig(HERE.parent / "docs/reference.png", dpi=110)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    found = Cells("reference").get(f"{GAME}, ppo", train)
    curves = {key: np.array(found[key].split(), float) for key in KEPT}
    for (start, end), theirs in zip(EARLY_WINDOWS, EARLY_RETURNS[GAME], strict=True):
        if (inside := (start <= curves["steps"]) & (curves["steps"] <= end)).any():
            ours = ", ".join(f"{key} {curves[key][inside].mean():.2f}" for key in KEPT[1:])
            print(f"{start:,} to {end:,} steps: {ours}; published returns {theirs}")
    print(f"last return {curves['mean_return'][-1]:.2f}; the aim is {TARGET}")
    plot(curves["steps"], curves["mean_return"])


if __name__ == "__main__":
    main()
