"""Real learning through the cluster, with default presets unless named.

A run stops once it meets its target. The return
is the mean raw return of the last 100 whole episodes.
"""

import argparse
import shutil
from functools import partial
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.cells import HERE, Cells
from benchmarks.common import metrics
from levelfleet import Client

STARPILOT = {"env": "procgen/starpilot", "network": "nature", "steps": "2M"}
APPO = {"algorithm": "appo", "network": {"name": "nature", "center": True}}
RUNS: dict[str, tuple[dict[str, Any], float]] = {
    "starpilot, ppo": (STARPILOT, 5.0),
    "breakout, ppo": ({"env": "atari/breakout", "steps": "1M"}, 3 * 1.7),
    "starpilot, appo": (STARPILOT | APPO, 5.0),
}
# A run goes on this far past its target, so that one lucky window does not end it.
MARGIN = 1.1
CURVE_POINTS = 150


def train(name: str, spec: dict[str, Any], target: float) -> dict[str, Any]:
    home = HERE / ".work" / name.replace(", ", "-")  # so that a run that was stopped goes on
    with Client.local(home) as client:
        job = client.job(begun[0].id) if (begun := client.jobs()) else client.submit(spec)
        for status in job.watch():
            if (status.mean_return or 0) >= MARGIN * target:
                job.cancel()
        assert status.state != "failed", status.error
        rows = [row for row in metrics(status) if row["episodes"] >= 100]
    shutil.rmtree(home)
    shown = rows[:: -max(len(rows) // CURVE_POINTS, 1)][::-1]
    return {
        "reached_at": next((row["steps"] for row in rows if row["mean_return"] >= target), None),
        "steps": rows[-1]["steps"],
        "final_return": rows[-1]["mean_return"],
        "curve": " ".join(f"{row['steps']}:{row['mean_return']:.2f}" for row in shown),
    }


def plot(results: dict[str, Any]) -> None:
    figure, panels = plt.subplots(1, len(results), figsize=(3.4 * len(results), 2.8), squeeze=False)
    for panel, (name, result) in zip(panels[0], results.items(), strict=True):
        points = [tuple(map(float, point.split(":"))) for point in result["curve"].split()]
        panel.plot([steps / 1000 for steps, _ in points], [score for _, score in points])
        panel.axhline(RUNS[name][1], color="grey", linestyle="--", linewidth=1)
        panel.set(title=name, xlabel="thousand steps", xlim=(0, None), ylim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0][0].set_ylabel("mean return")
    figure.tight_layout()
    figure.savefig(HERE.parent / "docs/learning.png", dpi=110)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cells = Cells("learning")
    for name, (spec, target) in RUNS.items():
        result = cells.get(name, partial(train, name, spec, target))
        print(
            f"{name}: reached {target:.1f} at step {result['reached_at']}; "
            f"{result['final_return']:.2f} at step {result['steps']}",
            flush=True,
        )
        plot({name: cells.done[name] for name in RUNS if name in cells.done})


if __name__ == "__main__":
    main()
