"""Resuming loses nothing, and leaves nothing on record that belongs to another run."""

import json
import shutil
from pathlib import Path

import pytest

from levelfleet import BadInput, JobFolder, load_policy, load_spec
from levelfleet.client.serial import SerialRunner
from levelfleet.core.records import Ending, TaskFiles
from levelfleet.store.home import Home
from levelfleet.training.task import Task
from tests.commands import succeeds
from tests.fleet import Cluster, node

POLE = {
    "env": "gym/CartPole-v1",
    "algorithm": {"name": "ppo", "envs": 2, "rollout": 16, "epochs": 1, "minibatches": 1},
    "network": {"name": "mlp", "hidden": 8},
    "resources": {"device": "cpu", "threads": 1},
    "steps": 96,
    "evaluation": {"every": 32, "sample": 4},
}
MAZES = {"kind": "experts", "env": {"id": "procgen/maze", "levels": [1]}, "steps": 600}
STEEP = {"algorithm.learning_rate": 0.5}


@pytest.fixture
def runner(tmp_path):
    with SerialRunner.open(Home(tmp_path)) as opened:
        yield opened


def run(runner, job, **options):
    return runner.run(job, lambda status: None, **options)


def resumed(runner, job, changes):
    runner.resume(job.id, changes)
    return run(runner, job.id)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def checkpoints(job):
    return sorted(Path(job.folder).rglob("checkpoints/*"))


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


def summary_of(job):
    return json.loads(Path(job.folder, "summary.json").read_text())


@pytest.mark.parametrize("harm", [Path.unlink, truncate])
def test_a_job_without_a_whole_checkpoint_is_refused_and_stays_as_it_was(runner, harm):
    job = run(runner, runner.submit(POLE))
    backup = {path: path.read_bytes() for path in checkpoints(job)}
    for path in backup:
        harm(path)
    before = contents(job.folder)
    with pytest.raises(BadInput, match=f"from step 96, as its checkpoints .* init_from: {job.id}"):
        runner.resume(job.id, {"steps": 128})
    assert runner.status(job.id) == job and contents(job.folder) == before

    for path, data in backup.items():
        path.write_bytes(data)
    assert resumed(runner, job, {"steps": 128}).steps == 128


@pytest.mark.parametrize("harm", [Path.unlink, truncate])
def test_a_queued_job_that_loses_its_checkpoints_fails_and_keeps_its_files(runner, harm):
    job = run(runner, runner.submit(POLE))
    runner.resume(job.id, {"steps": 128})
    for path in checkpoints(job):
        harm(path)
    before = contents(job.folder)
    with pytest.raises(BadInput, match="missing or damaged"):
        runner.resume(job.id, STEEP)
    assert runner.status(job.id).state == "queued"

    failed = run(runner, job.id)
    assert (failed.state, failed.steps) == ("failed", 96) and "missing or damaged" in failed.error
    Path(job.folder, "status.json").unlink()
    assert contents(job.folder) == before


def test_a_pipeline_is_refused_before_any_of_its_jobs_is_touched(runner, tmp_path):
    pipeline = run(runner, runner.submit(POLE | {"matrix": {"seed": [0, 1]}}))
    trained = [member for member in pipeline.jobs if member.kind == "train"]
    for member in trained:
        runner.resume(member.id, {"steps": 128})
    runner.lifecycle.cancel(pipeline.id)
    shutil.rmtree(Path(trained[1].folder, "checkpoints"))
    before = contents(tmp_path / "jobs")
    with pytest.raises(BadInput, match=f"job {trained[1].id} cannot go on"):
        runner.resume(pipeline.id, {"name": "another"})
    assert contents(tmp_path / "jobs") == before


def test_a_level_without_its_archive_is_refused_and_reuse_redoes_it(runner):
    search = MAZES | {"env": {"id": "procgen/heist", "mode": "hard", "levels": [1]}, "steps": 1}
    job = run(runner, runner.submit(search))
    runner.lifecycle.store.run("UPDATE tasks SET steps = 5, checkpoint_steps = 5")
    runner.lifecycle.check_can_resume(
        runner.lifecycle.job(job.id), load_spec(search | {"steps": 2})
    )
    truncate(*checkpoints(job))
    with pytest.raises(BadInput, match=f"level 1 of job {job.id} cannot .* reuse: {job.id}"):
        runner.resume(job.id, {"steps": 2})
    heir = run(runner, runner.submit(search | {"steps": 2, "reuse": job.id}))
    assert heir.state == "succeeded" and heir.steps <= 2


@pytest.mark.parametrize("harm", [Path.unlink, truncate])
def test_after_a_rewind_every_score_and_milestone_is_the_new_runs(runner, harm):
    spec = POLE | {"milestones": [32, 96]}
    job = run(runner, runner.submit(spec))
    old = {path.relative_to(job.folder): data for path, data in contents(job.folder).items()}
    for path in checkpoints(job)[1:]:
        harm(path)
    rewound = resumed(runner, job, STEEP | {"steps": 128})

    twin = run(runner, runner.submit(spec | {"steps": 32}))
    twin = resumed(runner, twin, STEEP | {"steps": 128})
    assert rewound.scores == twin.scores and rewound.scores[:3] != job.scores
    assert JobFolder(job.folder).results().equals(JobFolder(twin.folder).results())
    assert summary_of(job) == summary_of(twin) | {"job": job.id} and summary_of(job)["final"]
    for steps in (32, 64, 96, 128):
        ours, theirs = (
            load_policy(f"{each.folder}/milestones/step-{steps:012}.safetensors").weights()
            for each in (job, twin)
        )
        assert all((ours[name] == theirs[name]).all() for name in theirs)

    (aside,) = Path(job.folder, "rewound").iterdir()
    assert any(
        f"step 32; what had come after it is in rewound/{aside.name}" in w for w in rewound.warnings
    )
    kept = "policy.safetensors", "metrics.jsonl", f"milestones/step-{96:012}.safetensors"
    for name in (*kept, "episodes.csv"):
        assert (aside / name).read_bytes() == old[Path(name)]


def test_a_rewind_that_stops_short_leaves_no_later_score_milestone_or_video(finished, tmp_path):
    home = shutil.copytree(finished.home, tmp_path / "home")
    with SerialRunner.open(Home(home)) as runner:
        job = runner.status(finished.train.id)
        truncate(checkpoints(job)[-1])
        runner.resume(job.id, {"steps": 320})
        seen = []
        job = runner.run(job.id, seen.append, should_stop=lambda: bool(seen))
    assert job.steps == 128 and {score.steps for score in job.scores} == {128}
    assert set(JobFolder(job.folder).results().steps) == {128} and not summary_of(job)["final"]
    assert job.mean_return == JobFolder(job.folder).metrics().mean_return.iloc[-1]
    for folder in ("milestones", "videos"):
        assert {int(path.stem[-12:]) for path in Path(job.folder, folder).iterdir()} == {128}


def test_a_rewind_calls_off_the_evaluations_that_are_running(tmp_path):
    cluster = Cluster(tmp_path)
    (training,) = cluster.run(POLE, node("one", cpus=8))
    task = Task(load_spec(POLE))
    policy = task.policy_file(task.new_network().weights(), 32)
    cluster.lifecycle.save(training.attempt, 32, TaskFiles(policy=policy))
    assert "play" in {group.attempt.stage for group in cluster.groups()}
    cluster.scheduler.end(training, Ending("stopped"))
    (training,) = (group for group in cluster.groups() if group.attempt.stage == "train")
    cluster.scheduler.begin(training, 0, {})
    assert cluster.groups() == [training] and not training.attempt.folder.kept_policy_steps()


def test_the_scores_of_a_job_that_trains_on_are_not_final(runner):
    job = run(runner, runner.submit(POLE))
    assert summary_of(job)["final"]
    runner.resume(job.id, {"steps": 128})
    assert not summary_of(job)["final"]
    runner.lifecycle.cancel(job.id)
    assert resumed(runner, job, {"steps": 96}).scores == job.scores and summary_of(job)["final"]


def test_an_expert_that_trains_on_is_not_called_solved_for_its_old_policy(tmp_path):
    cluster = Cluster(tmp_path)
    spec = MAZES | {"algorithm": "ppo", "stop_when_solved": False}
    (group,) = cluster.run(spec, node("one"))
    cluster.scheduler.end(group, Ending("finished", "", True, 10.0, cap="steps"))
    cluster.lifecycle.resume(cluster.job, load_spec(spec | {"steps": "1M"}))
    assert tuple(cluster.lifecycle.store.one("SELECT solved, greedy_return FROM tasks")) == (
        0,
        None,
    )


def test_each_change_is_kept_with_the_step_from_which_it_held(runner, tmp_path):
    rate = 0.001  # a longer budget would stretch a schedule
    spec = POLE | {"algorithm": POLE["algorithm"] | {"learning_rate": rate}}
    job = run(runner, runner.submit(spec))
    assert not Path(job.folder, "changes.json").exists()
    resumed(runner, job, {"steps": 128})
    assert summary_of(job)["recipe"] == load_spec(spec | {"steps": 128}).recipe
    resumed(runner, job, STEEP | {"steps": 160})
    truncate(checkpoints(job)[-1])
    job = resumed(runner, job, {"steps": 192})

    changes = json.loads(Path(job.folder, "changes.json").read_text())["changes"]
    assert [tuple(change.values()) for change in changes] == [
        (96, "steps", 96, 128),
        (128, "algorithm.learning_rate", rate, 0.5),
        (128, "steps", 128, 160),
        (128, "steps", 160, 192),
    ]
    line = "algorithm.learning_rate from 0.001 to 0.5 at step 128"
    assert line in job.changes and line in succeeds("status", "--offline", job.folder)
    assert line in JobFolder(job.folder).report(tmp_path / "report.html").read_text()
    header = load_policy(job.policy).metadata
    assert header["changes"] == changes
    assert header["recipe"] == summary_of(job)["recipe"] != runner.lifecycle.job(job.id).spec.recipe
