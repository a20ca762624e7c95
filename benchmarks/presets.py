"""Trains agents on Breakout with their Atari presets. Only the budget is set.

Each runs serially, and one that was stopped goes on from its checkpoint.
"""

import argparse
from functools import partial
from typing import Any

from benchmarks.cells import Cells
from benchmarks.common import mean_and_error, run_or_go_on

ENV, EPISODES = "atari/breakout", 30
STEPS = {"appo": "80k", "dqn": "100k", "impala": "600k", "pqn": "300k"}


def score(name: str, spec: dict[str, Any]) -> dict[str, float]:
    status = run_or_go_on(f"presets-{name}", spec | {"env": ENV})
    return {"steps": status.steps} | mean_and_error(status)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cells, evaluation = Cells("presets"), {"episodes": EPISODES}
    specs: dict[str, dict[str, Any]] = {
        "random": {"kind": "evaluate", "policy": "random"} | evaluation
    }
    for name, steps in STEPS.items():
        specs[name] = {"algorithm": name, "steps": steps, "evaluation": evaluation}
    for name, spec in specs.items():
        print(name, cells.get(name, partial(score, name, spec)), flush=True)


if __name__ == "__main__":
    main()
