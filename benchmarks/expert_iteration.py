"""Trains `expert_iteration` with its preset on 200 easy levels, and scores it on 1,000 others.

The budgets are parts of the default. Each game runs serially on one thread, and one that was
stopped goes on from its checkpoint. The preset was chosen on other levels than the test's.
"""

import argparse
from functools import partial
from typing import Any

from benchmarks.cells import Cells
from benchmarks.common import mean_and_error, run_or_go_on

STEPS = {
    "maze": 100_000,
    "heist": 100_000,
    "jumper": 60_000,
    "leaper": 100_000,
    "bigfish": 300_000,
}
TEST, VALIDATION = "100000-100999", "1000-1199"
ABLATED = ("maze", "heist")
ABLATIONS = {
    "both": {},
    "no memory": {"revisit_cost": 0, "temperature": 1},
    "no labels": {"temperature": 1000},
}


def score(name: str, game: str, levels: str, policy: Any, **acting: float) -> dict[str, float]:
    spec = {"kind": "evaluate", "env": {"id": f"procgen/{game}", "levels": levels}}
    spec["policy"] = policy
    return mean_and_error(run_or_go_on(name, spec | ({"acting_options": acting} if acting else {})))


def measure(game: str, steps: int) -> dict[str, Any]:
    name = f"expert-iteration-{game}-{steps}"
    spec = {"env": f"procgen/{game}", "algorithm": "expert_iteration", "steps": steps}
    status = run_or_go_on(name, spec | {"resources": {"threads": 1, "shard_size": 16}})
    found = {"steps": status.steps, "minutes": round(status.seconds_run / 60, 1)}
    found["training return"] = round(status.mean_return or 0, 2)
    plays = {"test": (TEST, status.policy, {}), "random": (TEST, "random", {})}
    if game in ABLATED:
        plays |= {label: (VALIDATION, status.policy, each) for label, each in ABLATIONS.items()}
    return found | {
        label: score(f"{name}-{label}", game, levels, policy, **acting)
        for label, (levels, policy, acting) in plays.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=list(STEPS))
    parser.add_argument("--steps", type=int, help="for every game, such as the preset's 750000")
    given, cells = parser.parse_args(), Cells("expert_iteration")
    for game in given.games:
        name = f"{game}, {(steps := given.steps or STEPS[game])} steps"
        print(name, cells.get(name, partial(measure, game, steps)), flush=True)


if __name__ == "__main__":
    main()
