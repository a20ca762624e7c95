"""What a wrapper that does nothing costs: in stepping envs, and in a whole training job.

Run `python -m benchmarks.wrappers`. A share of 1 is the speed without wrappers.
"""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.cells import Cells
from benchmarks.common import fresh_cluster, metrics
from benchmarks.envs import ours, timed
from levelfleet.code.running import running
from levelfleet.code.snapshot import Snapshot

SOURCE = """
import gymnasium

class Vector(gymnasium.vector.VectorWrapper):
    def step(self, actions):
        return self.env.step(actions)

class Ordinary(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(action)
"""
KINDS = {"none": [], "vector": ["nothing:Vector"], "ordinary": ["nothing:Ordinary"]}


def stepping(env: str, turns: int) -> dict[str, float]:
    """By CPU time. They take turns, so that a change in the machine's speed touches all."""
    with ExitStack() as stack:
        stack.enter_context(running(Snapshot({"nothing.py": SOURCE.encode()})))
        steps = [ours(stack, {"id": env, "wrappers": each}, 1) for each in KINDS.values()]
        times = np.array([[timed(step, 8)[1] for step in steps] for _ in range(turns)])
    times = times[turns // 4 :]
    shares = dict(zip(KINDS, np.median(times[:, :1] / times, axis=0), strict=True))
    return shares | {"microseconds": times[:, 0].mean() * 1e6}


def training(env: str, updates: int, turns: int) -> dict[str, float]:
    """A tiny network leaves the envs as large a share of the job as they can have."""
    spec: dict[str, Any] = {
        "algorithm": {"name": "ppo", "envs": 64, "rollout": 128, "epochs": 1},
        "network": {"name": "mlp", "pool": 8, "hidden": 16, "layers": 1},
        "steps": updates * 64 * 128,
    }
    speeds: dict[str, list[float]] = {kind: [] for kind in KINDS}
    with tempfile.TemporaryDirectory() as folder, fresh_cluster() as client:
        (code := Path(folder, "nothing.py")).write_text(SOURCE)
        for kind in list(KINDS) * turns:
            wrapped = {"code": str(code), "env": {"id": env, "wrappers": KINDS[kind]}}
            first, *_, last = metrics(client.submit(spec | wrapped).wait())
            speeds[kind].append((last["steps"] - first["steps"]) / (last["time"] - first["time"]))
    bare = median(speeds["none"])
    return {kind: median(each) / bare for kind, each in speeds.items()} | {"steps_per_second": bare}


def main() -> None:
    cells = Cells("wrappers")
    for env in ("procgen/starpilot", "procgen/coinrun", "atari/pong"):
        cells.get(f"stepping/{env}", partial(stepping, env, 120))
    cells.get("training/procgen/starpilot", partial(training, "procgen/starpilot", 20, 5))
    for name, cell in cells.done.items():
        print(f"{name:32}", ", ".join(f"{key} {value:,.3f}" for key, value in cell.items()))


if __name__ == "__main__":
    main()
