"""Whether acting, stepping and learning overlap, with a network that only waits.

The job is laid out as on a GPU: one actor plays all the shards, in batches of fixed shape, and
their envs have all the cores. Where the three overlap, a round takes less than their sum.
"""

import argparse
import os
from statistics import median

from benchmarks.cells import Cells
from benchmarks.common import fresh_cluster, metrics
from benchmarks.waiting_network import ENTRY_POINTS
from levelfleet import Client

ROLLOUT, UPDATES, WARM_UP = 128, 13, 4
STEPS = 64 * ROLLOUT
ACTING_SECONDS, LEARNING_SECONDS = 0.5, 0.8
"""Of waiting, in a round."""
RUNS = {
    "stepping alone": (0, 0, False),
    "with acting": (ACTING_SECONDS, 0, False),
    "with acting and learning": (ACTING_SECONDS, LEARNING_SECONDS, False),
    "the same, with overlap": (ACTING_SECONDS, LEARNING_SECONDS, True),
}


def round_of(client: Client, acting: float, learning: float, overlap: bool) -> dict[str, int]:
    """Medians, in milliseconds."""
    spec = {
        "env": "procgen/coinrun",
        "algorithm": {"name": "waiting", "rollout": ROLLOUT, "epochs": 1, "overlap": overlap},
        "network": {"name": "waiting", "acting": acting / STEPS, "learning": learning / STEPS},
        "resources": {"actors": 1},
        "steps": UPDATES * STEPS,
    }
    rows = metrics(client.submit(spec).wait())[WARM_UP:]
    names = {"round": "seconds", "update": "update_seconds", "rollout": "rollout_seconds"}
    names |= {"inference": "inference_seconds", "waiting for envs": "env_seconds"}
    return {name: round(1000 * median(row[key] for row in rows)) for name, key in names.items()}


def all_runs() -> dict[str, dict[str, int]]:
    """One cell, as its runs are compared with each other."""
    os.environ["LEVELFLEET_CAPTURE"] = "eager"  # a replay would leave the waiting out
    with fresh_cluster(ENTRY_POINTS) as client:
        return {name: round_of(client, *run) for name, run in RUNS.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, milliseconds in Cells("overlap").get("coinrun", all_runs).items():
        print(f"{name}: {milliseconds}")


if __name__ == "__main__":
    main()
