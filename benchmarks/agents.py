"""Trains every agent with its preset, solves classic control, and sizes the frame stores.

Only the budget is set. The tasks are what two cores can afford for some twenty agents, so they show
that an agent learns, and cannot rank the agents.
"""

import argparse
import tracemalloc
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cells import HERE, Cells
from benchmarks.common import fresh_cluster, mean_and_error
from levelfleet import Client, JobStatus, load_spec
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.dqn.buffer import ReplayBuffer
from levelfleet.algorithms.ppg.agent import StoredRollout
from levelfleet.core.unroll import ShardPosition
from levelfleet.envs.procgen.games import PROCGEN_GAMES
from levelfleet.spec.registry import BUILT_IN
from levelfleet.training.actor.actor import Actor
from levelfleet.training.task import Task

POLE = {"env": "gym/CartPole-v1", "steps": "100k", "evaluation": {"episodes": 100}}
PICTURES = ["minigrid.wrappers:RGBImgPartialObsWrapper", "minigrid.wrappers:ImgObsWrapper"]
LAVA = {
    "env": {"id": "gym/MiniGrid-LavaField-v0", "levels": "0-19"},
    "steps": "60k",
    "evaluation": {"episodes": 5, "suites": {"train": {}}},
}
ROOM = LAVA | {"steps": "20k"}
ROOM["env"] = {"id": "gym/MiniGrid-Empty-5x5-v0", "levels": "0-19", "wrappers": PICTURES}
TASKS = {"es": POLE | {"steps": "1M"}, "ppo_pse": LAVA, "ppo_curl": ROOM, "drac": ROOM}
"""An update of `es` takes 16,000 steps, PSE needs levels to solve, and two agents need images."""
ELSEWHERE = ("search", "leap", "tree_a2c", "nec", "expert_iteration")
"""These have benchmarks of their own."""


def outcome(status: JobStatus) -> dict[str, float]:
    return mean_and_error(status) | {"steps": status.steps}


def replays(client: Client, task: dict[str, Any]) -> str:
    """Twenty episodes of `ppo`."""
    teacher, episodes = client.submit(task | {"evaluation": None}), 20 if task is POLE else 1
    spec = {"kind": "replays", "env": task["env"], "policy": teacher.id, "episodes": episodes}
    return client.submit(spec).wait().id


def at_random(client: Client, task: dict[str, Any]) -> dict[str, float]:
    spec = {"kind": "evaluate", "env": task["env"], "policy": "random"}
    return outcome(client.submit(spec | {"episodes": task["evaluation"]["episodes"]}).wait())


def with_its_preset(client: Client, name: str) -> dict[str, float]:
    task, algorithm = TASKS.get(name, POLE), dict[str, Any](name=name)
    if name == "bc":
        algorithm["replays"] = replays(client, task)
    elif name == "ppo_pse":
        algorithm["pse"] = {"replays": replays(client, task)}
    return outcome(client.submit(task | {"algorithm": algorithm}).wait())


def pendulum(client: Client) -> dict[str, float]:
    return outcome(client.submit(POLE | {"env": "gym/Pendulum-v1"}).wait())


def lava(client: Client) -> dict[str, float]:
    status = client.submit(HERE.parent / "examples/lava-densities.yaml").wait()
    return {score.suite: score.completed for score in status.scores}


def random_play(env: str) -> tuple[Task, Batch]:
    spec = {"env": env, "algorithm": {"envs": 8, "rollout": 256}, "resources": {"shard_size": 8}}
    task = Task(load_spec(spec | {"network": {"name": "mlp", "pool": 4, "hidden": 2}}))
    actor = Actor(task, lambda: None)
    actor.open(0, ShardPosition())
    return task, Batch(actor.roll_out([0]))


def ppg_gigabytes(game: str) -> float:
    """Of the preset's 32 updates of 64 rollouts, from the size of 8."""
    batch = random_play(f"procgen/{game}")[1]
    rollouts = [StoredRollout.of(batch, row, {}) for row in range(8)]
    columns = 256 * 4 * (1 + 15)
    return round(
        32 * 64 * np.mean([len(r.packed) + r.stacks.nbytes + columns for r in rollouts]) / 1e9, 2
    )


def dqn_gigabytes(game: str) -> float:
    """Of a million transitions, from what Python allocates for 2,048."""
    task, batch = random_play(f"atari/{game}")
    pairs = np.stack(
        [batch.observations[:, :-1].ravel(), batch.observations[:, 1:].ravel()], axis=1
    )
    tracemalloc.start()
    memory = ReplayBuffer(len(pairs), task.layout.spaces, 4, 0.6)
    memory.add(batch, pairs, *np.zeros((4, len(pairs))))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return round(held / len(pairs) / 1e3, 2)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cells = Cells("agents")
    with fresh_cluster() as client:
        names = (n for n in BUILT_IN["agents"] if n not in ELSEWHERE and "/" not in n)
        runs = {name: partial(with_its_preset, client, name) for name in names}
        runs["random"] = partial(at_random, client, POLE)
        runs["random on lava"] = partial(at_random, client, LAVA)
        runs["random in the room"] = partial(at_random, client, ROOM)
        runs["ppo on Pendulum-v1"] = partial(pendulum, client)
        runs["lava"] = partial(lava, client)
        runs["ppg's store, GB"] = lambda: {game: ppg_gigabytes(game) for game in PROCGEN_GAMES}
        games = ("pong", "breakout", "seaquest", "ms_pacman", "zaxxon")
        runs["dqn's replay, GB"] = lambda: {game: dqn_gigabytes(game) for game in games}
        for name, run in runs.items():
            print(name, cells.get(name, run), flush=True)


if __name__ == "__main__":
    main()
