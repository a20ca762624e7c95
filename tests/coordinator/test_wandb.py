"""Where the W&B mirror sends, and what. No key for the public service is ever in reach."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import pytest

from levelfleet import run_serial
from levelfleet.cluster import programs
from levelfleet.coordinator.mirrors import Mirrors
from levelfleet.exporting.results import Summary
from tests.cluster.helpers import metrics_in, until
from tests.wandb_server import wandb_server

MIRROR_ONCE = """
import pathlib, sys
from levelfleet.coordinator.mirrors import Mirrors
mirrors = Mirrors(pathlib.Path(sys.argv[1]), lambda job, warning: sys.exit(warning))
mirrors.start(sys.argv[2])
mirrors.close(120)
"""


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    """The user's HOME. They work in a folder inside it."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "XDG_", "NETRC")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for folder in (".config/wandb", "work/wandb"):
        (tmp_path / "user" / folder).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.chdir(tmp_path / "user/work")
    return tmp_path / "user"


@pytest.fixture
def server(user):
    """As `wandb login --host` leaves things."""
    with wandb_server() as server:
        (user / ".config/wandb/settings").write_text(f"[default]\nbase_url = {server.url}\n")
        host = server.url.removeprefix("http://")
        (user / ".netrc").write_text(f"machine {host}\n  login user\n  password {'k' * 40}\n")
        (user / ".netrc").chmod(0o600)
        yield server


@pytest.fixture
def job(finished, tmp_path):
    """The folder of a job that has ended, and asks for W&B."""
    folder = shutil.copytree(finished.train.folder, tmp_path / "home/jobs" / finished.train.id)
    spec = json.loads((folder / "spec.json").read_text()) | {"wandb": {"project": "levelfleet"}}
    (folder / "spec.json").write_text(json.dumps(spec))
    return folder


def mirror_in_a_cluster(job):
    """In the environment and the folder that a coordinator gets."""
    with programs.scratch_folder() as scratch:
        unused = dict.fromkeys(("name", "ray_address", "weights_url", "page", "dashboard"), "")
        site, home = programs.Site("127.0.0.1", "token", scratch), job.parents[1]
        environment = programs.coordinator(site, home, port=1, **unused).environment
        assert environment["HOME"] != os.environ["HOME"] and "https_proxy" not in environment
        command = [sys.executable, "-c", MIRROR_ONCE, home, job.name]
        subprocess.run(command, env=environment, cwd=scratch, check=True)


def set_state(job, state):
    status = json.loads((job / "status.json").read_text())
    status["job"]["state"] = state
    (job / "status.json").write_text(json.dumps(status))


def steps_of(run):
    return [row["global_step"] for row in run.history if "losses/entropy" in row]


def stand_in(folder, monkeypatch, code):
    (folder / "wandb.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


def test_a_private_server_gets_a_failed_job_as_failed_with_each_key_on_its_axis(job, server):
    summary = Summary.loads((job / "summary.json").read_bytes())
    scores = [replace(summary.scores[0], suite=f"suite{number}") for number in range(30)]
    (job / "summary.json").write_bytes(replace(summary, scores=scores).dumps())
    set_state(job, "failed")
    mirror_in_a_cluster(job)
    run = server.runs[job.name]
    assert run.ending == {"exitcode": 1}
    assert steps_of(run) == [row["steps"] for row in metrics_in(job)]

    defined = json.loads(run.config)["_wandb"]["value"]["m"]  # 1: name, 2: pattern, 5: its axis
    keys = {key for row in run.history for key in row if "/" in key}
    assert len([key for key in keys if "suite" in key]) == 30
    for key in keys - {"eval/step"}:
        matches = (m for m in defined if fnmatch(key, m.get("1") or m["2"]))
        axes = {defined[m["5"] - 1]["1"] for m in matches}
        assert axes == {"eval/step" if key.startswith("eval/") else "global_step"}


def test_wandb_offline_in_the_working_folder_keeps_everything_here(job, server):
    Path("wandb/settings").write_text("[default]\nmode = offline\n")
    Path("json.py").write_text("raise SystemExit('shadowed by a file of the user')")
    mirror_in_a_cluster(job)
    assert not server.runs and list(job.parents[1].glob("wandb/*/wandb/offline-run-*"))


def test_the_mirror_has_the_users_proxy(job, tmp_path, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    stand_in(tmp_path, monkeypatch, "import os; print(os.environ['https_proxy']); os._exit(0)")
    mirror_in_a_cluster(job)
    assert next(tmp_path.glob("home/wandb/*/mirror.log")).read_text() == "http://127.0.0.1:1\n"


@pytest.mark.slow
def test_what_never_arrived_is_sent_again_and_a_copy_gets_its_own_run(job, server, tmp_path):
    status = (job / "status.json").rename(tmp_path / "status.json")
    mirror_in_a_cluster(job)
    run = server.runs[job.name]
    assert run.ending["preempting"] and run.ending["exitcode"]
    steps, rows = steps_of(run), len(run.history)
    run.history, run.summary = run.history[:2], json.dumps(run.history[1])
    status.rename(job / "status.json")
    mirror_in_a_cluster(job)
    assert (steps_of(run), len(run.history), run.ending["exitcode"]) == (steps, rows, 0)

    copy = shutil.copytree(job.parents[1], tmp_path / "copy", symlinks=True) / "jobs" / job.name
    set_state(copy, "cancelled")
    mirror_in_a_cluster(copy)
    (other,) = (server.runs[name] for name in server.runs.keys() - {job.name})
    assert (steps_of(other), other.ending["exitcode"], run.ending["exitcode"]) == (steps, 255, 0)


DIES = "import os; open({!r}, 'a').write('x'); raise SystemExit('it broke')"


def test_a_mirror_that_dies_is_started_again_until_its_job_has_ended(job, tmp_path, monkeypatch):
    (starts := tmp_path / "starts").touch()
    stand_in(tmp_path, monkeypatch, DIES.format(str(starts)))
    monkeypatch.setattr("levelfleet.coordinator.mirrors._FIRST_DELAY_SECONDS", 0.01)
    warnings = []
    mirrors = Mirrors(job.parents[1], lambda _, warning: warnings.append(warning))
    mirrors.start(job.name)
    until(lambda: mirrors.tend() or len(warnings) == 2)
    mirrors.close(120)
    assert set(warnings) == {"wandb: it broke; the job goes on"}
    assert starts.read_text() in ("xxx", "xxxx")


def test_a_serial_run_notices_a_dead_mirror_while_it_trains(tmp_path, monkeypatch):
    class Noticed(Exception):
        pass

    def watch(status):
        if any("it broke" in warning for warning in status.warnings):
            raise Noticed

    stand_in(tmp_path, monkeypatch, "raise SystemExit('it broke')")
    spec = {"env": "gym/CartPole-v1", "algorithm": {"envs": 2, "rollout": 32}, "steps": "1M"}
    with pytest.raises(Noticed):
        run_serial(spec | {"wandb": True, "time_limit": 60}, tmp_path / "home", watch)
