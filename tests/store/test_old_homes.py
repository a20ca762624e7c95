"""What earlier releases stored still opens. Each folder in tests/data was written by one."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from levelfleet import JobFolder, load_policy, load_replays
from levelfleet.client.serial import SerialRunner
from levelfleet.core.errors import BadInput
from levelfleet.core.versions import build_of
from levelfleet.envs.gym.spec import GymSpec
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.store.home import Home
from levelfleet.store.jobs import Store
from levelfleet.training.learner.checkpoint import Checkpoint
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task


@pytest.fixture
def third(tmp_path):
    """A runner in a home with the third store, and its jobs by name."""
    home = shutil.copytree(Path(__file__).parents[1] / "data/home-store-3", tmp_path / "home")
    with SerialRunner.open(Home(home)) as runner:
        yield runner, dict(map(tuple, runner.lifecycle.store.run("SELECT name, id FROM jobs")))


def test_a_gymnasium_policy_keeps_the_scaling_that_it_was_trained_with(third):
    runner, job = third[0], third[1]["pendulum"]
    spec, frames = runner.lifecycle.job(job).spec, np.float32([[0.6, 0.8, 5]])
    policy, task = load_policy(runner.status(job).policy), Task(spec)
    (rebuilt := task.new_policy()).load_weights(policy.weights())
    for each in (policy, rebuilt):
        assert each.logits(frames)[0] == pytest.approx([0.02330828, 0.04999718], abs=1e-6)
    assert spec.recipe == policy.metadata["recipe"]

    state = Checkpoint.loads(runner.lifecycle.job(job).task_folder().checkpoint(16).read_bytes())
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


@pytest.fixture
def procgen(tmp_path):
    """The same, with jobs on Procgen that were stopped between two tasks or by their budget."""
    stored = Path(__file__).parents[1] / "data/home-store-3-procgen"
    with SerialRunner.open(Home(shutil.copytree(stored, tmp_path / "home"))) as runner:
        jobs = dict(map(tuple, runner.lifecycle.store.run("SELECT name, id FROM jobs")))
        policy = load_policy(runner.status(jobs["evaluated"]).policy)
        if policy.metadata["env_build"] != build_of(ProcgenSpec.libraries):
            pytest.skip("its checkpoints are from Procgen's other build")
        yield runner, jobs


def test_queued_evaluations_videos_and_replays_are_made(procgen):
    runner, jobs = procgen
    status = runner.run(jobs["evaluated"], print)
    assert status.state == "succeeded" and [s.steps for s in status.scores] == [8, 8, 16, 16]
    assert set(JobFolder(status.folder).results()["env"]) == {status.env}
    assert len(list(Path(status.folder).glob("videos/*-step-000000000016.mp4"))) == 2
    films = runner.lifecycle.job(status.id).tasks.where(stage="film")
    assert [task["policy_steps"] for task in films] == [8, 8, 16, 16]
    assert load_replays(runner.run(jobs["recording"], print).folder).levels == [0, 1]


@pytest.mark.parametrize(("name", "steps"), [("evaluated", 16), ("capped", 8)])
def test_a_job_that_its_budget_stopped_goes_on_with_a_larger_one(procgen, name, steps):
    runner, job = procgen[0], procgen[1][name]
    runner.run(job, print)
    with pytest.raises(BadInput, match="nothing left to do"):
        runner.resume(job, {"time_limit": 1000})
    runner.resume(job, {"steps": 24})
    assert runner.run(job, print).steps == 24
    log = [line["message"] for line in runner.lifecycle.job(job).log_lines(0)]
    assert any(line.endswith(f"restored the checkpoint of step {steps}") for line in log)


def test_a_migrated_store_has_the_tables_of_a_new_one(procgen, tmp_path):
    def layout(store):
        names = [name for (name,) in store.run("SELECT name FROM sqlite_master")]
        return {name: list(map(tuple, store.run(f"PRAGMA table_info({name})"))) for name in names}

    with closing(Store(tmp_path)) as new:
        assert layout(procgen[0].lifecycle.store) == layout(new)
