"""Held-out scores of policies that clone one route for each level."""

import argparse
import shutil
from functools import partial
from typing import Any

from benchmarks.cells import HERE, Cells
from levelfleet import Client, JobStatus
from levelfleet.envs.procgen.published import FINAL_RETURNS

MORE_LEVELS = {"maze": 700, "heist": 500}


def run(name: str, spec: Any) -> JobStatus:
    home = HERE / ".work" / name  # so that a run that was stopped goes on
    with Client.local(home) as client:
        job = client.job(begun[0].id) if (begun := client.jobs()) else client.submit(spec)
        status = job.wait()
    shutil.rmtree(home)
    return status


def minutes(status: JobStatus) -> float:
    assert status.finished_at
    return round((status.finished_at - status.submitted_at) / 60, 1)


def cloning(game: str, levels: int) -> dict[str, Any]:
    env = {"id": f"procgen/{game}", "levels": {"count": levels}}
    held_out = {"kind": "evaluate", "env": env | {"levels": "all"}, "sample": 300}
    clone = {
        "env": env,
        "algorithm": {
            "name": "bc",
            "replays": "$replays",
            "rollout": 8,
            "entropy": 0.5,
            "batch": 64,
            "minibatches": 128,
        },
        "steps": 50_000 + 200 * levels,
    }
    jobs = {
        "experts": {
            "kind": "experts",
            "env": env,
            "time_limit": 20,
            "algorithm": {"refine_steps": 10_000},
        },
        "replays": {"kind": "replays", "env": env, "policy": "$experts"},
        "clone": clone,
        "test": held_out | {"policy": "$clone"},
        "random": held_out | {"policy": "random"},
    }
    status = run(f"{game}-{levels}", {"jobs": jobs})
    found = {job.name: job for job in status.jobs}
    result = {"minutes": minutes(status), "solved": found["experts"].levels_solved}
    for name in ("test", "random"):
        (score,) = found[name].scores
        result |= {name: score.mean, f"{name}_error": score.deviation / score.episodes**0.5}
    return result | {"published": FINAL_RETURNS[game][1]}


def main() -> None:
    runs = {
        f"{game}-{levels}": partial(cloning, game, levels)
        for game, most in MORE_LEVELS.items()
        for levels in (200, most)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=runs, nargs="+", default=list(runs))
    cells = Cells("cloning")
    for name in parser.parse_args().only:
        print(name, cells.get(name, runs[name]), flush=True)


if __name__ == "__main__":
    main()
