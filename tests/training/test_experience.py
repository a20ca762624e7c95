"""dqn's replay memory and ppg's store outlast a planned stop."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from levelfleet import run_serial
from levelfleet.algorithms.ppg.agent import PPG
from levelfleet.client.serial import SerialRunner
from levelfleet.core.errors import Interrupted
from levelfleet.store.disk import RESERVE_BYTES
from levelfleet.store.home import Home
from levelfleet.training.learner import experience
from tests.cluster.helpers import metrics, weights
from tests.helpers import one_torch_thread  # noqa: F401
from tests.toys import Training

SIZES = {"envs": 4, "rollout": 8, "minibatches": 2, "learning_rate": 1e-3}
AGENTS = {
    "dqn": SIZES | {"name": "dqn", "batch": 8, "warm_up": 64, "capacity": 100},
    "ppg": SIZES | {"name": "ppg", "policy_updates": 4, "aux_epochs": 1},
}
SPEC = {
    "env": {"id": "procgen/bigfish", "levels": "0-3", "max_episode_steps": 6},
    "network": {"name": "mlp", "hidden": 4, "pool": 8},
    "steps": 9 * 32,
}


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(experience, "_FILE_BYTES", 20_000)


@pytest.fixture
def runner(tmp_path):
    with SerialRunner.open(Home(tmp_path / "home")) as runner:
        yield runner


def run(runner, job, **options):
    return runner.run(job, lambda status: None, **options)


def saved_files(status):
    return sorted(Path(status.folder).glob("checkpoints/experience/*"))


def log_of(runner):
    return "\n".join(
        row["message"] for row in runner.lifecycle.store.run("SELECT message FROM logs")
    )


def test_ppg_goes_on_bit_for_bit_after_a_stop_in_the_middle_of_its_auxiliary_phase(
    tmp_path, runner, monkeypatch
):
    spec, stops = SPEC | {"algorithm": AGENTS["ppg"]}, []
    monkeypatch.setattr("levelfleet.training.learner.learner._REPORT_SECONDS", 0)
    job = runner.submit(spec)
    with monkeypatch.context() as patch:

        def stop(*arguments):
            stops.append(True)
            raise Interrupted

        patch.setattr(PPG, "auxiliary_objective", stop)
        stopped = run(runner, job, should_stop=lambda: bool(stops))
    assert stopped.steps == 3 * 32 and len(saved_files(stopped)) > 1
    assert weights(run(runner, job).policy) == weights(run_serial(spec, tmp_path / "whole").policy)


def test_dqn_goes_on_learning_from_its_whole_memory(runner):
    job = runner.submit(SPEC | {"algorithm": AGENTS["dqn"], "steps": 2 * 32})
    run(runner, job)
    runner.resume(job, {"steps": 5 * 32})
    rows = metrics(run(runner, job))
    assert [row["replay_size"] for row in rows] == [32, 64, 96, 100, 100]
    assert all("q_loss" in row for row in rows[1:])


@pytest.mark.parametrize("capacity", [100, 70, 300])
def test_a_loaded_memory_holds_the_newest_transitions_that_fit(capacity):
    env = {"id": "gym/CartPole-v1", "frame_stack": 2, "max_episode_steps": 5}
    saved = Training(env, AGENTS["dqn"]).run(5).agent
    training = Training(env, AGENTS["dqn"] | {"capacity": capacity})
    training.agent.load_experience(saved.experience())
    ours, theirs, kept = training.agent.buffer, saved.buffer, min(capacity, 100)

    def newest(memory, size):
        slots = np.arange(memory.added - kept, memory.added) % size
        columns = memory.columns.values()
        return [each[slots] for each in columns] + [memory.stacks_of(2 * slots + n) for n in (0, 1)]

    assert len(ours) == kept
    np.testing.assert_equal(newest(ours, capacity), newest(theirs, 100))
    if capacity == 100:
        draws = [each.draw((1, 50), np.random.default_rng(0)) for each in (ours, theirs)]
        np.testing.assert_equal(*draws)
    assert training.run(1).rows[0]["replay_size"] == min(kept + 32, capacity)


@pytest.mark.parametrize(
    ("mishap", "changes", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), {}, "not a whole"),
        (Path.unlink, {}, "No such file"),
        (lambda path: None, {"algorithm.gamma": 0.5}, "algorithm.gamma has changed"),
    ],
)
def test_experience_that_cannot_be_used_is_gathered_afresh(runner, mishap, changes, reason):
    job = runner.submit(SPEC | {"algorithm": AGENTS["dqn"], "steps": 3 * 32})
    mishap(saved_files(run(runner, job))[-1])
    runner.resume(job, {"steps": 4 * 32} | changes)
    status = run(runner, job)
    assert status.state == "succeeded" and metrics(status)[-1]["replay_size"] == 32
    assert reason in log_of(runner) and len(saved_files(status)) == 1


def test_experience_that_does_not_fit_the_disk_is_left_out(runner, monkeypatch):
    free = SimpleNamespace(free=RESERVE_BYTES + 400_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: free)
    spec = SPEC | {"algorithm": AGENTS["dqn"] | {"capacity": 1000}, "steps": 6 * 32}
    status = run(runner, runner.submit(spec))
    assert status.state == "succeeded" and not saved_files(status)
    assert "cannot save the agent's experience" in log_of(runner)
