"""Trains `tree_a2c` on CartPole through the cluster, and times a step of large forests."""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.cells import Cells
from benchmarks.common import cluster_processes, cpu_seconds, fresh_cluster, metrics
from levelfleet import Client
from levelfleet.algorithms.tree_a2c.forest import Forest

ENV = "gym/CartPole-v1"
STEPS = 59_000  # the last whole update within 60k steps


def score(client: Client, policy: str) -> dict[str, float]:
    """Of 100 episodes with sampled actions."""
    spec = {"kind": "evaluate", "env": ENV, "policy": policy, "episodes": 100}
    (found,) = client.submit(spec).wait().scores
    return {
        "return": round(found.mean, 2),
        "error": round(found.deviation / found.episodes**0.5, 2),
    }


def train(client: Client, seed: int) -> dict[str, float]:
    """The seconds run from submitting the job to its end, and count all of the cluster's CPU."""

    def clocks() -> np.ndarray:
        machine = psutil.cpu_times()
        busy = machine.user + machine.nice + machine.system
        return np.array([time.monotonic(), cpu_seconds(cluster_processes(client)), busy])

    before = clocks()
    status = client.submit(
        {"env": ENV, "algorithm": "tree_a2c", "steps": STEPS, "seed": seed}
    ).wait()
    wall, ours, everyone = (clocks() - before).round(1).tolist()
    return score(client, status.id) | {
        "steps": status.steps,
        "trees": metrics(status)[-1]["trees"],
        "policy_bytes": Path(status.policy).stat().st_size,
        "wall_seconds": wall,
        "cpu_seconds": ours,
        "cpu_seconds_of_other_work": round(max(everyone - ours, 0), 1),
    }


def step_milliseconds(trees: int) -> float:
    """CPU time of an actor's and a critic's forest, on a shard of four pooled Atari stacks."""
    torch.set_num_threads(1)
    rng, forests = np.random.default_rng(0), {6: Forest(3, 6), 1: Forest(3, 1)}
    inputs = torch.from_numpy(rng.random((4, 4 * 42 * 42), np.float32))
    for outputs, forest in forests.items():
        forest.extend({
            "features": rng.integers(inputs.shape[1], size=(trees, 7)),
            "thresholds": rng.random((trees, 7)),
            "leaves": rng.random((trees, 8, outputs)),
        })  # fmt: skip
    began = time.thread_time()
    for forest in [*forests.values()] * 50:
        forest(inputs)
    return round(1000 * (time.thread_time() - began) / 50, 2)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cells = Cells("trees")
    for trees in (1000, 10_000, 50_000):
        cells.get(f"a step of {trees} trees, ms", partial(step_milliseconds, trees))
    with fresh_cluster() as client:
        for seed in range(3):
            cells.get(f"CartPole-v1, seed {seed}", partial(train, client, seed))
    for name, found in cells.done.items():
        print(name, found)


if __name__ == "__main__":
    main()
