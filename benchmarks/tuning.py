"""Steps that a search and a grid take to find a learning rate for CartPole.

Both have the range, the number of trials and the budget of examples/tune-cartpole.yaml. The value
that each chooses is then trained with another seed, and tested on other episodes.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cells import HERE, Cells
from levelfleet import load_spec, open_job, run_serial

EXAMPLE, FIELD = HERE.parent / "examples" / "tune-cartpole.yaml", "algorithm.learning_rate"
METHODS = ("search", "grid")
_TEST = {"episodes": 100}


def measure(method: str, seed: int) -> dict[str, Any]:
    changes: dict[str, Any] = {"seed": seed, "resources.threads": 1, "resources.device": "cpu"}
    if method == "grid":
        example = load_spec(EXAMPLE).to_dict()
        ends = example["search"][FIELD]
        grid = np.geomspace(ends["low"], ends["high"], example["trials"]).tolist()
        changes |= {"search": {FIELD: grid}, "checks": 1}
    with tempfile.TemporaryDirectory() as home:
        search = run_serial(load_spec(EXAMPLE, changes), home)
        assert search.best_spec and search.best_trial, search.error
        episodes = [open_job(job.id, home).results() for job in search.jobs if job.scores]
        again = load_spec(Path(search.best_spec), {"seed": 100 + seed, "evaluation": _TEST})
        test = run_serial(again, home)
    return {
        "training_steps": search.steps,
        "validation_steps": int(sum(table["length"].sum() for table in episodes)),
        "learning_rate": search.best_trial.values[FIELD],
        "validation_return": search.best_trial.score,
        "test_return": test.scores[-1].mean,
        "trials": [[t.values[FIELD], t.state, t.steps, t.score] for t in search.trials],
    }


def cell(method: str, seed: int) -> dict[str, Any]:
    return Cells("tuning").get(f"{method}, seed {seed}", lambda: measure(method, seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    for seed in range(parser.parse_args().seeds):
        for method in METHODS:
            print(method, seed, {k: v for k, v in cell(method, seed).items() if k != "trials"})


if __name__ == "__main__":
    main()
