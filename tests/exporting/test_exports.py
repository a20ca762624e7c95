"""Each export is opened by the tool that it is for, and must give our actions."""

import os
import subprocess
import sys

import gymnasium
import numpy as np
import onnxruntime
import pyarrow.parquet
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from ray.rllib.core.rl_module.rl_module import RLModule

from levelfleet import (
    gymnasium_env,
    load_policy,
    load_replays,
    load_spec,
    register_gymnasium_envs,
    run_serial,
)
from levelfleet.cluster.programs import offline_ray_environment, scratch_folder
from levelfleet.envs.gym.ids import make
from levelfleet.envs.procgen.games import PROCGEN_GAMES
from levelfleet.training.task import Task
from tests.commands import refusal, succeeds
from tests.helpers import one_torch_thread, stock_procgen  # noqa: F401

SPECS = {
    "nature": {"env": "procgen/coinrun", "network": {"name": "nature", "hidden": 16}},
    "stacks and memory": {
        "env": {"id": "procgen/bigfish", "frame_stack": 2},
        "network": {"name": "impala", "hidden": 8, "core": "lstm"},
    },
    "atari": {"env": "atari/pong", "algorithm": "dqn", "network": {"name": "nature", "hidden": 8}},
    "continuous": {"env": "gym/Pendulum-v1", "network": {"name": "mlp", "core": "gru"}},
    "fields and skills": {"env": "gym/MiniGrid-LavaField-v0", "algorithm": "ppo_diayn"},
    "macros": {"env": "gym/CartPole-v1", "algorithm": {"name": "dqn", "macros": [[0, 1, 1]]}},
}


def shaken_policy(spec, path):
    """Its weights are large enough for its actions to depend on what it sees."""
    task = Task(load_spec(spec))
    network, generator = task.new_network(), torch.Generator().manual_seed(0)
    with torch.no_grad():
        network.policy.weight.normal_(generator=generator)
        if network.macros:
            network.macros.define(0, [0, 1, 1])
            network.policy.bias[2] = 9
        if network.moments:
            network.moments.mean.normal_(0, 0.1, generator=generator)
    path.write_bytes(task.policy_file(network.weights(), 0))
    return task.spec.env


def observations(env, count=5, slots=3):
    """[step][slot], as the env gives them."""
    name = env.id
    envs = [
        make(env.game, {}) if env.family == "gym" else gymnasium_env(name) for _ in range(slots)
    ]
    steps = [[each.reset(seed=seed)[0] for seed, each in enumerate(envs)]]
    for seed, each in enumerate(envs):
        each.action_space.seed(seed)
    return steps + [[e.step(e.action_space.sample())[0] for e in envs] for _ in range(count - 1)]


@pytest.mark.parametrize(
    "name", ["nature", *(pytest.param(name, marks=pytest.mark.slow) for name in list(SPECS)[1:])]
)
def test_onnxruntime_gives_our_actions(tmp_path, name):
    env = shaken_policy(SPECS[name], path := tmp_path / "policy.safetensors")
    skill = 2 * ("skills" in name)
    succeeds("export", path, "--out", tmp_path / "policy.onnx", "--skill", skill)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert os.fsencode(sys.prefix) not in (tmp_path / "policy.onnx").read_bytes()
    acting, thinking = load_policy(path), load_policy(path)
    acting.skill = thinking.skill = skill
    inputs = {i.name: i for i in session.get_inputs()}
    feed = (
        {"state": np.zeros((3, inputs["state"].shape[1]), np.float32)} if "state" in inputs else {}
    )
    for batch in observations(env):
        if "obs" in inputs:
            feed["obs"] = batch = np.array(batch)
        else:
            feed |= {key: np.array([each[key[4:]] for each in batch]) for key in inputs}
        actions, logits, *state = session.run(None, feed)
        feed |= dict(zip(["state"], state, strict=False))
        np.testing.assert_allclose(logits, thinking.logits(batch), atol=2e-4)
        np.testing.assert_allclose(actions, acting.act(batch, greedy=True), atol=2e-4)


@pytest.mark.parametrize("name", list(SPECS)[:4])
def test_rllib_opens_the_module_and_gives_our_outputs(tmp_path, name):
    env = shaken_policy(SPECS[name], path := tmp_path / "policy.safetensors")
    succeeds("export", path, "--out", tmp_path / "a module")
    module, policy = RLModule.from_checkpoint(str(tmp_path / "a module")), load_policy(path)
    state = {k: torch.tensor(np.array([v] * 3)) for k, v in module.get_initial_state().items()}
    assert module.is_stateful() == bool(state)
    for batch in map(np.array, observations(env)):
        seen = torch.tensor(batch[:, None] if state else batch)
        found = module.forward_inference({"obs": seen, "state_in": state})
        state, logits = found.get("state_out", {}), policy.logits(batch)
        np.testing.assert_allclose(found["action_dist_inputs"].reshape(3, -1), logits, atol=2e-4)
        assert name != "atari" or found["actions"].tolist() == logits.argmax(axis=1).tolist()


def test_an_exported_expert_solves_its_level_in_stock_procgen(finished, tmp_path):
    path = tmp_path / "expert.onnx"
    succeeds("export", finished.experts.id, "--level", 1, "--out", path, "--home", finished.home)
    session, env = onnxruntime.InferenceSession(path), stock_procgen("maze", 1)
    state, done = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32), [False]
    while not done[0]:
        action, _, state = session.run(None, {"obs": env.observe()[1]["rgb"], "state": state})
        env.act(action)
        reward, _, done = env.observe()
    assert reward[0] == 10


READ_WITH_RLLIB = """
import sys, gymnasium, numpy, ray
from ray.rllib.algorithms.bc import BCConfig
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8, _temp_dir=sys.argv[3])
config = (
    BCConfig()
    .environment(observation_space=gymnasium.spaces.Box(0, 255, (64, 64, 3), numpy.uint8),
                 action_space=gymnasium.spaces.Discrete(15))
    .offline_data(input_=[sys.argv[1]], input_compress_columns=[])
)
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.offline.offline_prelearner import OfflinePreLearner
batch = OfflineData(config).data.take_batch(1000)
spaces = config.observation_space, config.action_space
reader = OfflinePreLearner.__new__(OfflinePreLearner)
reader.config, reader.is_multi_agent = config, False
reader.observation_space, reader.action_space = spaces
episodes = reader._map_to_episodes(batch, to_numpy=True)["episodes"]
numpy.savez(sys.argv[2], actions=[e.get_actions(0) for e in episodes],
            frames=[e.get_observations(0) for e in episodes],
            ended=[e.is_terminated for e in episodes])
"""


@pytest.mark.slow
def test_rllib_reads_replays_as_offline_data(finished, tmp_path):
    path, read = tmp_path / "replays.parquet", tmp_path / "read.npz"
    succeeds("export", finished.replays.id, "--out", path, "--home", finished.home)
    with scratch_folder() as scratch:
        environment = os.environ | offline_ray_environment(scratch, loopback=True)
        command = [sys.executable, "-c", READ_WITH_RLLIB, path, read, scratch]
        subprocess.run(command, env=environment | {"RAY_ADDRESS": "local"}, check=True)
    ours, theirs = list(load_replays(finished.replays.replays)), np.load(read)
    assert np.array_equal(theirs["actions"], np.concatenate([t.actions for t in ours]))
    assert np.array_equal(theirs["frames"], np.concatenate([t.frames for t in ours]))
    assert np.flatnonzero(theirs["ended"]).tolist() == [
        *np.cumsum([len(t.actions) for t in ours]) - 1
    ]


def test_atari_replays_export_as_stacks_and_a_cut_is_no_ending(tmp_path):
    env = {"id": "atari/pong", "levels": [3], "max_episode_steps": 6}
    job = run_serial({"kind": "replays", "env": env, "policy": "random", "episodes": 1}, tmp_path)
    succeeds("export", job.folder, "--out", tmp_path / "pong.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "pong.parquet")
    assert table["truncateds"].to_pylist() == [False] * 5 + [True]
    assert not any(table["terminateds"].to_pylist())
    view = gymnasium_env("atari/pong")
    seen = [view.reset(options={"level": 3})[0]]
    seen += [view.step(action)[0] for action in table["actions"].to_pylist()]
    assert np.array_equal(table["obs"].combine_chunks().to_numpy_ndarray(), seen[:-1])
    assert np.array_equal(table["new_obs"].combine_chunks().to_numpy_ndarray(), seen[1:])


def test_what_cannot_be_exported_is_refused(finished, tmp_path):
    train, replays = finished.train.folder, finished.replays.folder
    assert ".onnx" in refusal("export", train, "--out", tmp_path / "a.pt")
    assert "has no replays" in refusal("export", train, "--out", tmp_path / "a.parquet")
    assert ".parquet" in refusal("export", replays, "--out", tmp_path / "a.onnx")
    (theirs := tmp_path / "class_and_ctor_args.pkl").touch()
    assert "holds other files" in refusal("export", train, "--out", tmp_path)
    assert set(tmp_path.iterdir()) == {theirs}


@pytest.mark.parametrize("game", PROCGEN_GAMES)
def test_gymnasiums_checker_passes_every_game(game):
    register_gymnasium_envs()
    env = gymnasium.make(f"levelfleet/{game}-v0", levels="5-9", render_mode="rgb_array")
    check_env(env.unwrapped)
    assert env.reset(seed=1)[1]["level"] in range(5, 10) and env.render().shape == (512, 512, 3)


def test_the_gymnasium_env_is_stock_procgen(finished):
    env, stock = gymnasium_env("procgen/maze", max_episode_steps=200), stock_procgen("maze", 2)
    frame, info = env.reset(options={"level": 2})
    for action in load_replays(finished.replays.replays)[2].actions:
        assert np.array_equal(frame, stock.observe()[1]["rgb"][0])
        stock.act(np.array([action]))
        frame, reward, terminated, truncated, info = env.step(action)
    assert (reward, terminated, truncated, info["completed"]) == (10, True, False, True)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(4)
    env.reset()
    assert [env.step(4)[2:4] for _ in range(200)][-2:] == [(False, False), (False, True)]
