"""`prune` frees checkpoints, and nothing else."""

import io
import json
import os
import shutil
from pathlib import Path

import pytest

from levelfleet import BadInput, list_jobs, open_job, run_serial
from levelfleet.client.serial import SerialRunner
from levelfleet.store.home import Home
from tests.commands import attempt, refusal, succeeds
from tests.store.test_naming import QUICK


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    home = tmp_path_factory.mktemp("pruned")
    run_serial(QUICK | {"name": "done", "steps": 48, "milestones": [16]}, home)
    with SerialRunner.open(Home(home)) as runner:
        stopped, steps = runner.submit(QUICK | {"name": "stopped", "steps": "1M"}), [0]
        runner.run(stopped, lambda status: steps.append(status.steps), lambda: steps[-1] > 0)
        runner.lifecycle.cancel(stopped)
        runner.submit(QUICK | {"name": "open"})
    return home


@pytest.fixture
def home(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "home")


def contents(home):
    return {path: path.read_bytes() for path in (home / "jobs").rglob("*") if path.is_file()}


def resume(home, name, steps):
    return attempt("run", "--serial", "--home", home, "--resume", name, "--set", f"steps={steps}")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_it_says_what_would_be_lost_and_waits_for_a_yes(home, monkeypatch):
    before = contents(home)
    text = succeeds("prune", "--home", home)
    assert "resume; fork at 48" in text and "fork at 16" in text and "stopped" not in text
    succeeds("prune", "--yes", "--dry-run", "--home", home)
    assert not any(job.removed for job in open_job("done", home).prune("none"))
    for answer, is_removed in (("\n", False), ("y\n", True)):
        monkeypatch.setattr("sys.stdin", Terminal(answer))
        succeeds("prune", "--home", home)
        assert (contents(home) != before) == is_removed


def test_only_checkpoints_go_and_a_resume_does_not_go_back_to_a_milestone(home):
    before, (size,) = contents(home), (job.disk_bytes for job in list_jobs(home, state="succeeded"))
    (pruned,) = json.loads(succeeds("prune", "--yes", "--json", "--home", home))
    after = contents(home)
    (gone,) = before.keys() - after.keys()
    assert gone.match("checkpoints/step-*48.safetensors") and pruned["removed"]
    assert pruned["freed_bytes"] == len(before[gone]) == size - list_jobs(home)[0].disk_bytes
    assert all(after[path] == before[path] for path in before.keys() - {gone})

    outcome = resume(home, "done", 64)
    assert outcome.status == 2 and "was pruned" in outcome.err and "init_from" in outcome.err
    assert contents(home) == after and open_job("done", home).status().state == "succeeded"
    assert "no checkpoints to remove" in succeeds("prune", "--home", home)
    assert run_serial(QUICK | {"init_from": "done"}, home).state == "succeeded"
    gone.write_bytes(before[gone])
    assert resume(home, "done", 64).status == 0


def test_an_unfinished_job_is_pruned_only_when_asked_for(home):
    open_job("stopped", home).prune("last", yes=True)
    (plan,) = json.loads(succeeds("prune", "--state", "cancelled", "--json", "--home", home))
    assert plan["name"] == "stopped" and plan["ends_resuming"] and plan["checkpoints"] == 1
    succeeds("prune", "stopped", "done", "--keep", "none", "--yes", "--home", home)
    assert not list(home.glob("jobs/*/checkpoints/*.safetensors"))
    assert len([*home.glob("jobs/*/policy.*"), *home.glob("jobs/*/milestones/*")]) == 3
    assert "was pruned" in resume(home, "stopped", "1M").err


def test_what_is_open_or_awaited_is_left_alone(home):
    with SerialRunner.open(Home(home)) as runner:
        runner.submit({"jobs": {"first": QUICK, "second": QUICK}})
        runner.run(open_job("first", home).id, lambda status: None)
        runner.submit({"jobs": {"heir": QUICK | {"init_from": "done"}}})
        runner.lifecycle.job(open_job("heir", home).id).update(held=True)
    before = contents(home)
    assert "is queued" in refusal("prune", "stopped", "open", "--yes", "--home", home)
    assert "did you mean 'last'" in refusal("prune", "done", "--keep", "lats", "-y", "--home", home)
    text = succeeds("prune", "--yes", "--keep", "none", "--home", home)
    assert "is waiting to use it" in text and "has not ended" in text
    assert contents(home) == before


def test_a_checkpoint_that_is_held_elsewhere_frees_nothing(home, tmp_path):
    job = open_job("done", home)
    os.link(last := max(job.path.glob("checkpoints/*")), tmp_path / "link")
    (pruned,) = job.prune(yes=True)
    assert pruned.freed_bytes == 0 and not last.exists()


def test_an_unsolved_level_that_is_pruned_cannot_go_on(tmp_path):
    env = {"id": "procgen/maze", "levels": [5], "max_episode_steps": 1}
    agent = QUICK["algorithm"] | {"name": "ppo"}
    job = run_serial(
        QUICK | {"kind": "experts", "env": env, "algorithm": agent, "network": "mlp"}, tmp_path
    )
    (pruned,) = open_job(job.id, tmp_path).prune(yes=True)
    assert pruned.ends_resuming and Path(job.experts[0].policy).exists()
    with (
        SerialRunner.open(Home(tmp_path)) as runner,
        pytest.raises(BadInput, match=r"level 5.*pruned"),
    ):
        runner.resume(job.id, {"steps": 32})


def test_a_pruned_job_forks_where_prune_said_that_it_would(home):
    (pruned,) = open_job("done", home).prune(yes=True)
    assert (pruned.lost_steps, pruned.kept_steps) == ([48], [16])
    for source in ("done@48", "done"):
        assert "no checkpoint of step 48" in refusal("fork", source, "--home", home)
    fork = succeeds("fork", "done@16", "--home", home).strip()
    open_job("done", home).prune("none", yes=True)
    assert resume(home, fork, 64).status == 0


def test_a_pruned_job_cannot_resume_in_another_home_either(home, tmp_path):
    (job := open_job("done", home)).prune(yes=True)
    job.download(tmp_path / "copy", checkpoints=True)
    succeeds("import", tmp_path / "copy", "--home", other := tmp_path / "other")
    assert "was pruned" in resume(other, "done", 64).err
