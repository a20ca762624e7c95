"""Small tasks, and stock simulators to compare ours with."""

import textwrap

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from levelfleet.code.running import running
from levelfleet.code.snapshot import Snapshot
from levelfleet.core.unroll import ShardPosition
from levelfleet.envs.procgen.env import safe_to_collect
from levelfleet.policies.file import policy_from_bytes
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.spec.agents import agent_section
from levelfleet.spec.job import load_spec
from levelfleet.spec.registry import BUILT_IN
from levelfleet.training.actor.actor import Actor
from levelfleet.training.task import Task
from levelfleet.transport.codec import decode_unroll, encode_unroll
from levelfleet.transport.v1 import unrolls_pb2

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """As in a worker. Importing this fixture turns it on for a module."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def make_task(env, slots=2, rollout=16, shards=1, network=None, **algorithm):
    algorithm = {"name": "ppo", "envs": slots * shards, "rollout": rollout} | algorithm
    if algorithm["name"] != "impala":
        algorithm = {"epochs": 1, "minibatches": 1} | algorithm
    spec = {
        "env": env,
        "algorithm": algorithm,
        "network": network or {"name": "mlp", "hidden": 2, "layers": 1},
        "precision": "float32",
        "resources": {"shard_size": slots},
    }
    return Task(load_spec(spec))


def make_network(task, seed=0):
    return ActorCritic(task.spec.network, task.layout.spaces, task.spec.env.frame_stack, seed)


def policy_of(task, network):
    return policy_from_bytes(task.policy_file(network.weights(), 0))


def over_the_wire(task, unroll):
    message = unrolls_pb2.Unroll.FromString(encode_unroll(unroll, 1, 0).SerializeToString())
    received = decode_unroll(message, task.layout.max_bytes)
    task.layout.check(received.arrays)
    return received


def roll_out(task, count=1, network=None, shard=0, position=None):
    """Consecutive unrolls of one shard, as the learner receives them."""
    actor = Actor(task, lambda: None)
    actor.open(shard, position or ShardPosition())
    actor.adopt(0, (network or make_network(task)).weights())
    return [over_the_wire(task, actor.roll_out([shard])[0]) for _ in range(count)]


def joined(unrolls):
    """One long trajectory, with whole observations. `first` and `seen` have one more step."""
    parts = [u.arrays | {"seen": u.arrays["frames"][u.arrays["stacks"]]} for u in unrolls]
    names = ("actions", "rewards", "levels", "truncated", "life_lost")
    whole = {name: np.concatenate([part[name] for part in parts], axis=1) for name in names}
    for name in ("first", "seen"):
        whole[name] = parts[0][name]
        for part in parts[1:]:
            assert np.array_equal(whole[name][:, -1], part[name][:, 0])
            whole[name] = np.concatenate([whole[name], part[name][:, 1:]], axis=1)
    return whole


def stock_procgen(game, level, mode="easy", **options):
    from procgen import ProcgenGym3Env

    if mode != "exploration":
        options |= {"start_level": int(level), "num_levels": 1}
    env = ProcgenGym3Env(1, game, distribution_mode=mode, num_threads=0, **options)
    return safe_to_collect(env)


def assert_same_arrays(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        assert array.dtype == theirs[name].dtype, name
        assert np.array_equal(array, theirs[name]), name


NEED_THEIR_OWN_ENVS = ("leap", "expert_iteration")
# Those with code of their own that runs without Ray, and that need no env of their own.
AGENTS = {
    name: agent_section(name)
    for name in BUILT_IN["agents"]
    if "/" not in name
    and name not in NEED_THEIR_OWN_ENVS
    and not getattr(agent_section(name), "with_parts", None)
}
RLLIB_AGENTS = [name for name in BUILT_IN["agents"] if "/" in name]


def own_code(**sources):
    """`with own_code(idea="..."):` lets specs name what those modules hold."""
    files = {f"{name}.py": textwrap.dedent(text).encode() for name, text in sources.items()}
    return running(Snapshot(files, sources))
