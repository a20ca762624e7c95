"""What earlier releases stored still opens. Each folder in tests/data was written by one."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from levelfleet import load_policy
from levelfleet.client.serial import SerialRunner
from levelfleet.core.versions import build_of
from levelfleet.envs.gym.spec import GymSpec
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.store.home import Home
from levelfleet.training.learner.checkpoint import Checkpoint
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task


def test_a_home_with_the_first_store_is_migrated_evaluated_and_resumed(tmp_path):
    home = shutil.copytree(Path(__file__).parents[1] / "data/home-store-1", tmp_path / "home")
    (job,) = (folder.name for folder in (home / "jobs").iterdir())
    with SerialRunner.open(Home(home)) as runner:
        status = runner.status(job)
        assert (status.state, status.steps) == ("succeeded", 8)
        policy = load_policy(status.policy)
        assert policy.act(np.zeros((1, 64, 64, 3), np.uint8)).shape == (1,)

        env = {"id": "procgen/maze", "levels": [4, 5], "max_episode_steps": 3}
        evaluation = runner.submit({"kind": "evaluate", "policy": job, "env": env})
        assert [r.held_out for r in runner.run(evaluation, print).results] == [False, True]

        if policy.metadata["env_build"] != build_of(ProcgenSpec.libraries):
            pytest.skip("its checkpoint is from Procgen's other build")
        runner.resume(job, {"steps": 16})
        status = runner.run(job, print)
        assert (status.state, status.steps) == ("succeeded", 16)
        sql = "SELECT 1 FROM logs WHERE message = 'restored the checkpoint of step 8'"
        assert runner.lifecycle.store.one(sql)


@pytest.fixture
def third(tmp_path):
    """A runner in a home with the third store, and its jobs by name."""
    home = shutil.copytree(Path(__file__).parents[1] / "data/home-store-3", tmp_path / "home")
    with SerialRunner.open(Home(home)) as runner:
        yield runner, dict(map(tuple, runner.lifecycle.store.run("SELECT name, id FROM jobs")))


def test_a_gymnasium_policy_keeps_the_scaling_that_it_was_trained_with(third):
    runner, job = third[0], third[1]["pendulum"]
    spec, frames = runner.lifecycle.spec(job), np.float32([[0.6, 0.8, 5]])
    policy, task = load_policy(runner.status(job).policy), Task(spec)
    (rebuilt := task.new_policy()).load_weights(policy.weights())
    for each in (policy, rebuilt):
        assert each.logits(frames)[0] == pytest.approx([0.02330828, 0.04999718], abs=1e-6)
    assert spec.recipe == policy.metadata["recipe"]

    state = Checkpoint.loads(runner.lifecycle.folder(job, None).checkpoint(16).read_bytes())
    with closing(Trainer(task, None, lambda: None, device="cpu", threads=1)) as trainer:
        trainer.agent.load_state(state.agent)
        (bonus,) = trainer.agent.parts
    (variance,) = (value for name, value in state.agent.items() if name.endswith("sizes.variance"))
    expected = variance / (1 - spec.algorithm.diayn.gamma**2)
    assert bonus.return_moments.variance.item() == pytest.approx(expected)

    if state.env_build != build_of(GymSpec.libraries):
        pytest.skip("its checkpoint is from another release of Gymnasium")
    runner.resume(job, {"steps": 32})
    assert [score.steps for score in runner.run(job, print).scores] == [16, 32]


def test_a_job_with_an_option_that_has_no_effect_goes_on(third):
    runner, job = third[0], third[1]["q"]
    runner.resume(job, {})
    assert runner.run(job, print).state == "succeeded"


def test_a_comparison_that_was_under_way_is_finished(third):
    runner, job = third[0], third[1]["table"]
    status = runner.run(job, print)
    assert status.state == "succeeded" and status.comparison.games == ["gym/Pendulum-v1"]
