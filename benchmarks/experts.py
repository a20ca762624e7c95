"""Experts by search through the cluster, with the default spec: 120 CPU seconds a level at most.

Every expert is replayed here, from its file, in stock Procgen. A level counts as solved only if
that completes it and the level kept within its time.
"""

import argparse
from functools import partial
from statistics import fmean, median
from typing import Any

import numpy as np
import torch

from benchmarks.cells import Cells
from benchmarks.common import fresh_cluster
from levelfleet import Expert, Job, JobSpec, load_policy
from levelfleet.envs.procgen.env import stock_env
from levelfleet.envs.procgen.games import PROCGEN_GAMES
from levelfleet.spec.job import load_spec

CAP_SECONDS = 120
NOISY_EPISODES = 50
# The returns that normalise to 0 and 1, from OpenAI's train-procgen.
RANGES = {
    "easy": {
        "bigfish": (1, 40), "bossfight": (0.5, 13), "caveflyer": (3.5, 12),
        "chaser": (0.5, 13), "climber": (2, 12.6), "coinrun": (5, 10),
        "dodgeball": (1.5, 19), "fruitbot": (-1.5, 32.4), "heist": (3.5, 10),
        "jumper": (1, 10), "leaper": (1.5, 10), "maze": (5, 10),
        "miner": (1.5, 13), "ninja": (3.5, 10), "plunder": (4.5, 30),
        "starpilot": (2.5, 64),
    },
    "hard": {
        "bigfish": (0, 40), "bossfight": (0.5, 13), "caveflyer": (2, 13.4),
        "chaser": (0.5, 14.2), "climber": (1, 12.6), "coinrun": (5, 10),
        "dodgeball": (1.5, 19), "fruitbot": (-0.5, 27.2), "heist": (2, 10),
        "jumper": (1, 10), "leaper": (1.5, 10), "maze": (4, 10),
        "miner": (1.5, 20), "ninja": (2, 10), "plunder": (3, 30),
        "starpilot": (1.5, 35),
    },
}  # fmt: skip
# Each suite: its games, its levels, and what it changes in the spec.
SUITES: dict[str, tuple[tuple[str, ...], str, dict[str, Any]]] = {
    "easy": (PROCGEN_GAMES, "0-4", {}),
    "unseen": (PROCGEN_GAMES, "100-104", {}),
    "mazes": (("maze",), "0-199", {}),
    "robust": (("maze", "coinrun", "heist", "miner"), "0-4", {"algorithm.robustify": True}),
    "hard": (PROCGEN_GAMES, "0-0", {"env.mode": "hard"}),
    "ppo": (
        ("coinrun", "heist", "miner", "starpilot"),
        "1-1",
        {"algorithm": "ppo", "time_limit": CAP_SECONDS, "steps": "100M"},
    ),
}


def completions(spec: JobSpec, expert: Expert, episodes: int, noise: float) -> float:
    env, policy = stock_env(spec.env, expert.level, episodes), load_policy(expert.policy or "")
    rng, outcomes = np.random.default_rng(expert.level), {}
    while len(outcomes) < episodes:
        _, views, first = env.observe()
        chosen = policy.act(views["rgb"], greedy=True, first=first)
        env.act(np.where(rng.random(episodes) < noise, rng.integers(15, size=episodes), chosen))
        for slot in np.flatnonzero(env.observe()[2]):
            outcomes.setdefault(slot, bool(env.get_info()[slot]["prev_level_complete"]))
    return fmean(outcomes.values())


def spec_of(suite: str, game: str) -> JobSpec:
    _, levels, changes = SUITES[suite]
    env = {"id": f"procgen/{game}", "levels": levels}
    return load_spec({"kind": "experts", "env": env}, changes)


def measure(job: Job, suite: str, game: str) -> dict[str, Any]:
    result, spec = job.wait(), spec_of(suite, game)
    experts = result.experts
    cell: dict[str, Any] = {
        "wall_seconds": round((result.finished_at or 0) - result.submitted_at, 1),
        "solved": [int(e.solved and completions(spec, e, 1, 0) == 1) for e in experts],
        "cpu_seconds": [round(expert.cpu_seconds, 1) for expert in experts],
        "returns": [round(expert.greedy_return or 0, 2) for expert in experts],
    }
    if suite == "robust":
        cell["completed_with_noise"] = [completions(spec, e, NOISY_EPISODES, 0.05) for e in experts]
    return cell


def report(suite: str, cells: dict[str, dict[str, Any]]) -> None:
    print(f"\n{suite}\n| Game | Solved | Median CPU s | Mean return | Normalised | With noise |")
    every_cost, levels = [], 0
    for game, cell in cells.items():
        pairs = zip(cell["solved"], cell["cpu_seconds"], strict=True)
        costs = [seconds for solved, seconds in pairs if solved and seconds <= CAP_SECONDS]
        every_cost, levels = every_cost + costs, levels + len(cell["solved"])
        (low, high), score = (
            RANGES["hard" if suite == "hard" else "easy"][game],
            fmean(cell["returns"]),
        )
        columns = (
            game,
            f"{len(costs)}/{len(cell['solved'])}",
            f"{median(costs):.1f}" if costs else "",
            f"{score:.1f}",
            f"{(score - low) / (high - low):.2f}",
            f"{fmean(cell['completed_with_noise']):.0%}" if suite == "robust" else "",
        )
        print(f"| {' | '.join(columns)} |")
    wall = max(cell["wall_seconds"] for cell in cells.values())
    cost = f"{median(every_cost):.1f}" if every_cost else "no"
    print(f"{len(every_cost)} of {levels} solved, at a median of {cost} CPU s; {wall:.0f} s in all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    suites = parser.parse_args().suites or list(SUITES)
    cells = Cells("experts")
    torch.set_num_threads(1)
    for suite in suites:
        names = {game: f"{suite}, {game}" for game in SUITES[suite][0]}
        if missing := [game for game, name in names.items() if name not in cells.done]:
            with fresh_cluster() as client:
                jobs = {game: client.submit(spec_of(suite, game)) for game in missing}
                for game, job in jobs.items():
                    cells.get(names[game], partial(measure, job, suite, game))
        report(suite, {game: cells.done[name] for game, name in names.items()})


if __name__ == "__main__":
    main()
