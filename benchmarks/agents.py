"""Trains every agent through the cluster, solves classic control, and sizes the frame stores.

The game's budget and network are what two cores can afford for some twenty agents. They show that
an agent learns and what it costs, and cannot rank the agents.
"""

import argparse
import tracemalloc
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.cells import HERE, Cells
from benchmarks.common import fresh_cluster, metrics
from levelfleet import Client, JobStatus, load_spec
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.dqn.buffer import ReplayBuffer
from levelfleet.algorithms.ppg.agent import StoredRollout
from levelfleet.core.unroll import ShardPosition
from levelfleet.envs.procgen.games import PROCGEN_GAMES
from levelfleet.spec.agents import agent_section
from levelfleet.spec.registry import BUILT_IN
from levelfleet.training.actor.actor import Actor
from levelfleet.training.task import Task

GAME = {"id": "procgen/starpilot", "levels": "0-3"}
NETWORK = {"name": "mlp", "pool": 4, "hidden": 128, "activation": "relu", "center": True}
STEPS, EPISODES = 60_000, 25
SHORT = {"envs": 32, "rollout": 32, "minibatches": 4, "gamma": 0.99}
CHANGES: dict[str, dict[str, Any]] = {
    "appo": SHORT | {"batch_envs": 16},
    "impala": {"envs": 32, "batch_envs": 16, "rollout": 16},
    "a2c": {"envs": 32, "rollout": 8},
    "ppg": SHORT | {"policy_updates": 16, "aux_epochs": 3, "aux_rollouts": 16},
    "daac": SHORT | {"value_epochs": 3},
    "dqn": {
        "envs": 32, "batch_envs": 16, "minibatches": 16, "batch": 128, "warm_up": 5000,
        "target_every": 50, "n_step": 10, "learning_rate": 5e-4,
        "epsilon": {"start": 1, "end": 0.05, "over": 0.4},
    },
    "es": {"rollout": 100, "envs": 32},
}  # fmt: skip
CONTROL = {
    "ppo on CartPole-v1": ("CartPole-v1", "ppo", "100k"),
    "ppo on Pendulum-v1": ("Pendulum-v1", "ppo", "100k"),
    "dqn on CartPole-v1": ("CartPole-v1", "dqn", "80k"),
}


def outcome(status: JobStatus) -> dict[str, float]:
    (score,) = status.scores
    found = {"return": score.mean, "error": score.deviation / score.episodes**0.5}
    if status.kind == "train":
        seconds = sum(row["seconds"] for row in metrics(status)[1:])
        found |= {"steps": status.steps}
        found["steps_per_second"] = (status.steps - metrics(status)[0]["steps"]) / seconds
    return {name: round(value, 2) for name, value in found.items()}


@cache
def replays(client: Client) -> str:
    experts = client.submit({"kind": "experts", "env": GAME, "algorithm": {"refine_steps": 0}})
    return client.submit({"kind": "replays", "env": GAME, "policy": experts.id}).wait().id


def on_the_game(client: Client, name: str) -> dict[str, float]:
    if name == "random":
        spec = {"kind": "evaluate", "env": GAME, "policy": name, "episodes": EPISODES}
        return outcome(client.submit(spec).wait())
    implementation = agent_section(name).implementation  # that of ppo_rnd is that of ppo
    same = (n for n in CHANGES if agent_section(n).implementation == implementation)
    options = CHANGES.get(next(same, name), SHORT)
    if name == "bc":
        options = {"replays": replays(client)}
    elif name == "ppo_pse":
        options = options | {"pse": {"replays": replays(client)}}
    spec = {
        "env": GAME,
        "algorithm": options | {"name": name},
        "network": NETWORK | {"center": name != "es"},
        "steps": STEPS,
        "evaluation": {"episodes": EPISODES, "suites": {"train": {}}},
    }
    return outcome(client.submit(spec).wait())


def control(client: Client, env: str, agent: str, steps: str) -> dict[str, float]:
    """With the agent's preset. The score is of 100 episodes with sampled actions."""
    spec = {"env": f"gym/{env}", "algorithm": agent, "steps": steps}
    return outcome(client.submit(spec | {"evaluation": {"episodes": 100}}).wait())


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
        runs = {name: partial(control, client, *given) for name, given in CONTROL.items()}
        names = (
            name
            for name in ("random", *BUILT_IN["agents"])
            if name not in ("search", "leap", "tree_a2c") and "/" not in name
        )
        runs |= {name: partial(on_the_game, client, name) for name in names}
        runs["lava"] = partial(lava, client)
        runs["ppg's store, GB"] = lambda: {game: ppg_gigabytes(game) for game in PROCGEN_GAMES}
        games = ("pong", "breakout", "seaquest", "ms_pacman", "zaxxon")
        runs["dqn's replay, GB"] = lambda: {game: dqn_gigabytes(game) for game in games}
        for name, run in runs.items():
            print(name, cells.get(name, run), flush=True)


if __name__ == "__main__":
    main()
