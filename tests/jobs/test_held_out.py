"""An evaluation calls a level held out only if it is, and leaves none of its levels out."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from levelfleet import JobFolder, SpecError, gymnasium_env, load_policy, load_replays, run_serial
from levelfleet.client.serial import SerialRunner
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.envs.making import make_env
from levelfleet.jobs.evaluate import results
from levelfleet.policies import playing
from levelfleet.spec.envs import resolve_env, stored_env
from levelfleet.store.home import Home
from tests.helpers import one_torch_thread  # noqa: F401
from tests.toys import Training
from tests.written_envs import registered, scripted

BRIEF = {
    "algorithm": {"envs": 4, "rollout": 16, "epochs": 1, "minibatches": 1},
    "network": {"name": "mlp", "hidden": 4},
    "steps": 64,
}


def splits(status):
    assert status.state == "succeeded", status.error
    return {score.suite: score.split for score in status.scores}


def test_other_seeds_of_an_atari_game_are_not_held_out_but_another_mode_is(tmp_path):
    env = {"id": "atari/breakout", "levels": "0-199", "max_episode_steps": 2, "frame_stack": 1}
    suites = {"seeds": {"levels": "1000-1001"}, "fresh": {"levels": "all"}}
    suites["mode"] = {"levels": [1000], "mode": 4}
    spec = BRIEF | {"env": env, "evaluation": {"episodes": 1, "suites": suites}}
    trained = run_serial(
        spec | {"algorithm": BRIEF["algorithm"] | {"envs": 2, "rollout": 2}, "steps": 4}, tmp_path
    )
    assert splits(trained) == {"seeds": "train", "fresh": "train", "mode": "held_out"}
    assert any("repeats a training start" in warning for warning in trained.warnings)
    strict = {"kind": "evaluate", "policy": trained.id, "held_out": True}
    with pytest.raises(SpecError, match="held_out: every seed of atari/breakout repeats"):
        run_serial(strict | {"env": env | {"levels": [1000]}}, tmp_path)


@pytest.mark.parametrize(
    ("env", "split"),
    [
        ("MiniGrid-Empty-5x5-v0", "train"),
        ("FrozenLake-v1", "train"),
        ("MiniGrid-DoorKey-8x8-v0", "held_out"),
    ],
)
def test_an_env_with_one_start_holds_nothing_out(tmp_path, env, split):
    env = {"id": f"gym/{env}", "levels": "0-9", "max_episode_steps": 3}
    evaluation = {"episodes": 1, "suites": {"test": {"levels": [100]}}}
    assert splits(run_serial(BRIEF | {"env": env, "evaluation": evaluation}, tmp_path)) == {
        "test": split
    }


class TenLevels(gymnasium.Env):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, first=500):
        self.first = first

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {"level": self.first + seed % 10}

    def step(self, action):
        return np.zeros(1), 0.0, True, False, {}


def test_the_level_that_an_env_reports_is_believed(tmp_path):
    env = {"id": registered(TenLevels), "levels": "0-199"}
    suites = {"seeds": {"levels": "1008-1009"}, "others": {"options": {"first": 0}}}
    evaluation = {"episodes": 1, "sample": 3, "suites": suites}
    trained = run_serial(BRIEF | {"env": env, "evaluation": evaluation, "steps": 128}, tmp_path)
    assert splits(trained) == {"seeds": "train", "others": "held_out"}
    assert load_policy(trained.policy).metadata["reported_levels"] == "500-509"
    rows = JobFolder(trained.folder).results().query("suite == 'seeds'")
    assert (list(rows.level), list(rows.env_seed)) == ([508, 509], [1008, 1009])
    assert any("new seeds play training levels" in warning for warning in trained.warnings)

    strict = {"kind": "evaluate", "policy": trained.id, "held_out": True}
    failed = run_serial(strict | {"env": env | {"levels": [1000]}}, tmp_path)
    assert failed.state == "failed" and "played level 500, which is not held out" in failed.error


def test_wrapped_procgen_levels_are_not_held_out_for_a_policy_that_lists_none(tmp_path):
    name = registered(lambda: gymnasium_env("procgen/maze", levels="0-9"))
    env = {"id": name, "levels": "0-199", "max_episode_steps": 2}
    (path := tmp_path / "policy.safetensors").write_bytes(policy_file(env))
    spec = {"kind": "evaluate", "policy": str(path), "episodes": 1}
    status = run_serial(spec | {"env": env | {"levels": "1000-1001"}}, tmp_path / "home")
    assert splits(status) == {"main": "train"} and all(each.level < 10 for each in status.results)


def policy_file(env, **header):
    task = Training(env, BRIEF["algorithm"], BRIEF["network"]).task
    stored, weights = POLICY_FORMAT.loads(task.policy_file(task.new_network().weights(), 0))
    return POLICY_FORMAT.dumps(stored | header, weights)


@pytest.fixture
def experts(tmp_path):
    """Level 1 has an expert, and level 2 has none."""
    env = {"id": "procgen/maze", "levels": "1-2", "max_episode_steps": 2}
    spec = BRIEF | {
        "kind": "experts",
        "env": env,
        "algorithm": BRIEF["algorithm"] | {"name": "ppo"},
    }
    job = run_serial(spec, tmp_path)
    with SerialRunner.open(Home(tmp_path)) as runner:
        runner.lifecycle.store.run("UPDATE tasks SET has_policy = 0, solved = 0 WHERE level = 2")
    return job, {"kind": "evaluate", "policy": job.id, "env": env}


def test_a_level_without_an_expert_counts_with_random_play(tmp_path, experts):
    status = run_serial(experts[1], tmp_path)
    assert [each.level for each in status.results] == [1, 2] and status.scores[0].episodes == 2
    assert json.loads(Path(status.folder, "summary.json").read_text())["method"] == "ppo"
    assert "played at random" in status.warnings[0]


def test_policies_and_experts_of_the_other_procgen_build_are_refused(tmp_path, experts):
    job, spec = experts
    other = policy_file(spec["env"], env_build="procgen-of-another-kind 0.10.7")
    (path := Path(job.experts[0].policy)).write_bytes(other)
    for policy in (job.id, str(path)):
        with pytest.raises(SpecError, match=r"trained on procgen-of-another-kind .* other pixels"):
            run_serial(spec | {"policy": policy}, tmp_path)


def test_an_env_without_a_time_limit_is_cut_at_the_stated_cap(tmp_path, monkeypatch):
    for module in (playing, results):
        monkeypatch.setattr(module, "MAX_ENDLESS_STEPS", 40)
    (path := tmp_path / "policy.safetensors").write_bytes(policy_file("gym/CliffWalking-v1"))
    spec = {"policy": str(path), "env": "gym/CliffWalking-v1", "greedy": True, "episodes": 1}
    status = run_serial(spec | {"kind": "replays"}, tmp_path / "home")
    (episode,) = load_replays(status.folder)
    assert (len(episode.actions), episode.truncated) == (40, True)
    assert "cut at 40 steps" in status.warnings[0]


def test_a_nan_reward_fails_an_evaluation_by_name(tmp_path):
    env = scripted({"reward": np.nan}, since=3)
    status = run_serial({"kind": "evaluate", "policy": "random", "env": env}, tmp_path)
    assert status.state == "failed" and f"{env}: the reward is nan" in status.error


@pytest.mark.parametrize("variant", [{}, {"difficulty": 0}])
def test_breakout_serves_each_ball_for_a_player_that_never_fires(variant):
    def ends(spec):
        env = make_env(spec, 1, lambda slot: 0)
        return any(env.step(np.zeros(1, int)).ended[0] for _ in range(400))

    spec = resolve_env({"id": "atari/breakout"} | variant)
    recorded = {k: v for k, v in spec.fields_but_levels().items() if k != "fire_on_life"}
    assert ends(spec) and not ends(stored_env(recorded))


def test_a_q_policy_takes_a_random_action_now_and_then_unless_it_is_greedy():
    def actions(**settings):
        played = playing.play(policy, spec, [Start(0, 0)], PlaySettings(**settings), record=True)
        return set(played[0][1]["actions"].tolist())

    spec = resolve_env({"id": scripted({}), "max_episode_steps": 1500})
    policy = Training(spec.id, {"name": "dqn"}).policy()
    assert len(actions()) == 2 and len(actions(greedy=True)) == len(actions(epsilon=0)) == 1
    frames = np.zeros((20_000, 2), np.float32)
    strays = policy.act(frames) != policy.act(frames, greedy=True)
    assert strays.mean() == pytest.approx(0.005, abs=0.003)
