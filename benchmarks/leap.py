"""Trains LEAP as examples/leap.yaml does, with three seeds, and scores each saved policy."""

import argparse
import tempfile
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import shortest_path

from benchmarks.cells import HERE, Cells
from levelfleet import load_policy, load_spec, run_serial
from levelfleet.envs.gym.lava_map import FLOOR, GOAL, LavaMap

SEEDS = 3
JOB = load_spec(HERE.parent / "examples/leap.yaml").children["train"].to_dict()
SUITES = {name: suite["env"] for name, suite in JOB.pop("evaluation")["suites"].items()}


def true_distances(layout: np.ndarray) -> np.ndarray:
    """By breadth-first search, between all cells. No way leads on from lava or from the goal."""
    places = np.argwhere(np.ones_like(layout))
    is_beside = np.abs(places[:, None] - places).sum(axis=2) == 1
    return shortest_path(is_beside & (layout == FLOOR).reshape(-1, 1), unweighted=True)


@torch.no_grad()
def accuracy(policy: Any, options: dict[str, Any], levels: range) -> dict[str, float]:
    """Over the cells that an episode can visit, and over pairs of different safe cells."""
    env, exact, close = LavaMap(**options), [], []
    for level in levels:
        layout = env.reset(seed=level)[0]["observation"][..., 0]
        true, is_safe = true_distances(layout), layout.ravel() == FLOOR
        is_start = is_safe & np.isfinite(true[:, (layout.ravel() == GOAL).argmax()])
        layouts, cells = torch.tensor(layout).long().reshape(1, -1), torch.arange(layout.size)[None]
        is_exact = (policy.vae(layouts, cells)[0].argmax(dim=2) == cells)[0].numpy()
        exact += is_exact[np.isfinite(true[is_start]).any(axis=0)].tolist()
        found = policy.distances.encoder(layouts, cells, 0 * cells)[0]
        errors = policy.distances(found[:, None], found).amin(dim=2).numpy() - true
        close += (np.abs(errors) <= 1)[is_start[:, None] & is_start & (true > 0)].tolist()
    return {"exact_reconstructions": float(np.mean(exact)), "within_1": float(np.mean(close))}


def scores(home: str, policy: str, **fields: Any) -> dict[str, dict[str, float]]:
    """On the same 200 seeds for every policy. The tests' are none that training draws from."""
    found = {}
    for name, env in SUITES.items():
        env = env | {"levels": "0-199" if name == "train" else "10000-10199"}
        spec = {"kind": "evaluate", "policy": policy, "env": env} | fields
        (score,) = run_serial(spec, home).scores
        found[name] = {"completed": score.completed, "discounted": score.discounted_mean}
    return found


def train(home: str, seed: int) -> dict[str, Any]:
    began = time.process_time()
    status = run_serial(JOB | {"seed": seed}, home)
    seconds, policy = time.process_time() - began, load_policy(status.policy)
    options = JOB["env"]["options"]
    return {
        "cpu_seconds": round(seconds, 1),
        "training levels": accuracy(policy, options, range(options["num_levels"])),
        "new levels": accuracy(policy, SUITES["lava-25"]["options"], range(10_000, 10_050)),
        "subgoals": scores(home, status.id),
        "no subgoals": scores(home, status.id, acting_options={"subgoals": 0}),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cells = Cells("leap")
    with tempfile.TemporaryDirectory() as home:
        runs = {"random": partial(scores, home, "random")}
        runs |= {f"seed {seed}": partial(train, home, seed) for seed in range(SEEDS)}
        for name, run in runs.items():
            print(name, cells.get(name, run), flush=True)


if __name__ == "__main__":
    main()
