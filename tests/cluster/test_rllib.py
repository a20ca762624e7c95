"""RLlib's own algorithms as jobs."""

import numpy as np
import pytest

from levelfleet import SpecError, load_policy, load_spec, run_serial
from levelfleet.store.home import Home
from tests.cluster.helpers import dashboard_actors, log_of, metrics, once, until, weights

FISH = {"id": "procgen/bigfish", "levels": "0-3", "max_episode_steps": 12}


@pytest.mark.slow
def test_rllibs_ppo_learns_and_goes_on_after_a_stop(client):
    algorithm = {"name": "rllib/ppo", "rollout": 64, "learning_rate": 3e-3, "minibatches": 2}
    spec = {
        "env": "gym/CartPole-v1",
        "algorithm": algorithm,
        "steps": 8192,
        "resources": {"threads": 1},
    }
    job = client.submit(spec | {"evaluation": {"every": 4096}})
    once(job, lambda status: status.steps >= 3072)
    stopped = job.cancel().steps
    job.resume()
    status = job.wait()
    rows = metrics(status)
    assert f"restored the checkpoint of step {stopped:,}" in log_of(job)
    assert [row["steps"] for row in rows] == list(range(512, 8193, 512))
    assert rows[0]["episode_return"] == rows[0]["episode_length"] < 35  # raw, and at random
    assert rows[stopped // 512]["entropy"] < rows[0]["entropy"] - 0.01
    assert [score.steps for score in status.scores] == [4096, 8192] and status.scores[-1].mean > 90
    assert load_policy(status.policy).metadata["algorithm"] == "rllib/ppo"


@pytest.mark.slow
def test_iterations_that_end_no_episode_or_only_one(client):
    algorithm = {"name": "rllib/ppo", "envs": 1, "rollout": 8, "minibatches": 2}
    spec = {"env": {"id": "gym/MountainCar-v0", "max_episode_steps": 16}, "algorithm": algorithm}
    job = client.submit(spec | {"steps": 32, "resources": {"threads": 1}})
    assert [row.get("episode_return") for row in metrics(job.wait())] == [None, -16, None, -16]
    job.resume(steps=40)
    assert job.wait().steps == 40


@pytest.mark.parametrize(
    ("name", "actors"),
    [("rllib/appo", None), ("rllib/impala", 1)],
)
@pytest.mark.slow
def test_asynchronous_algorithms_train_our_network_on_procgen(client, name, actors):
    algorithm = {"name": name, "envs": 4, "rollout": 16} | ({} if actors else {"minibatches": 2})
    spec = {"env": FISH, "algorithm": algorithm, "network": {"name": "nature", "hidden": 16}}
    spec |= {"steps": 640, "milestones": [64], "resources": {"actors": actors, "threads": 1}}
    status = client.submit(spec).wait()
    last = metrics(status)[-1]
    assert last["steps"] == 640 and last["episode_length"] <= 12
    assert {"policy_loss", "value_loss", "entropy"} <= last.keys()
    assert weights(status.policy) != weights(
        f"{status.folder}/milestones/step-{64:012}.safetensors"
    )
    assert load_policy(status.policy).act(np.zeros((2, 64, 64, 3), np.uint8)).shape == (2,)

    def only_ours_are_left():
        actors = dashboard_actors(client.dashboard, Home(client.home).token()).values()
        return {actor["class_name"] for actor in actors} == {"LevelfleetActor", "LevelfleetLearner"}

    until(only_ours_are_left, pause=0.5)


def test_what_rllib_would_ignore_is_refused(tmp_path):
    spec = {"env": FISH, "algorithm": "rllib/ppo"}
    for field, value in {
        "network.core": "lstm",
        "algorithm.rnd": True,
        "algorithm.clip_range": {"start": 0.2, "end": 0},
        "sampler.name": "plr",
        "kind": "experts",
        "phases": [{"at": 5, "env": {"levels": "0-9"}}],
    }.items():
        with pytest.raises(SpecError, match=f"^{field}"):
            load_spec(spec, {field: value})
    with pytest.raises(SpecError, match="needs Ray"):
        run_serial(spec, tmp_path)
