"""One job's life under a real Slurm, so the tests run in order. `make test-slurm` runs them.

$SLURM_PREFIX names a folder that install.sh made, to use in place of this environment.
"""

import json
import os
import sqlite3
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from levelfleet.coordinator.bulletin import read_bulletin
from levelfleet.store.home import Home
from tests.cluster.helpers import ROOT, metrics_in, until
from tests.deploy.hosts import Network
from tests.slurm.slurm_site import PATIENCE, Site

pytestmark = pytest.mark.timeout(4 * PATIENCE)

PREFIX = os.environ.get("SLURM_PREFIX", sys.prefix)
LEVELFLEET = f"{PREFIX}/bin/levelfleet"
SBATCH = ["sbatch", "--parsable"]
SCRIPT = [ROOT / "deploy/slurm/train.sbatch", PREFIX, "idea/job.json"]
STEPS = 4000
# It would take 13 minutes, at almost no cost, until the file `hurry` exists.
IDEA = """
import os, time
import gymnasium

class Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0 if os.path.exists({hurry!r}) else 0.2)
        return super().step(action)
"""
SPEC = {
    "env": {"id": "gym/CartPole-v1", "wrappers": ["idea:Slow"]},
    "algorithm": {"envs": 1, "rollout": 16, "epochs": 1, "minibatches": 1},
    "steps": STEPS,
    "checkpoint_every": 3,
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(Network(tmp_path_factory.mktemp("network")), tmp_path_factory.mktemp("site"))
    site.environment |= {"LEVELFLEET_HOME": str(site.home), "LEVELFLEET_START_TIMEOUT": "600"}
    site.environment |= {"LEVELFLEET_WORKER_TIMEOUT": "120", "LEVELFLEET_HEAD_TIMEOUT": "120"}
    (idea := site.folder / "idea").mkdir()
    (idea / "idea.py").write_text(IDEA.format(hurry=str(site.folder / "hurry")))
    (idea / "job.json").write_text(json.dumps(SPEC))
    with closing(site):
        site.start()
        yield site


@pytest.fixture(scope="module")
def job(site):
    number = site.run(*SBATCH, "--cpus-per-task=1", *SCRIPT, site.home, "--set=name=slow")
    folder = until(
        lambda: next(site.home.glob("jobs/j*"), None) or check_alive(site, number),
        PATIENCE,
        pause=2,
    )
    return SimpleNamespace(number=number, id=folder.name, folder=folder)


def check_alive(site, number):
    assert site.job(number)["JobState"] in ("PENDING", "RUNNING"), site.output(number)


def steps_of(job):
    return max((row["steps"] for row in metrics_in(job.folder)), default=0)


def training(site, job, restarts):
    """Waits until this run of the script has saved a new checkpoint. Gives its node."""
    if restarts:
        site.job_once(job.number, "PENDING", Restarts=str(restarts))
    before = set(job.folder.glob("checkpoints/step-*"))
    if restarts:  # Slurm would wait for two minutes
        site.run("scontrol", "update", f"job={job.number}", "TimeLimit=240", "StartTime=now")
    node = site.job_once(job.number, "RUNNING")["BatchHost"]

    def has_saved():
        check_alive(site, job.number)
        return set(job.folder.glob("checkpoints/step-*")) - before

    until(has_saved, PATIENCE, pause=2)
    assert [path.name for path in site.home.glob("jobs/j*")] == [job.id]
    return node


def traced(site, *arguments):
    """A command on the login node, which must neither dial an address nor open the store."""
    trace = site.folder / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,open,openat", "-o", trace]
    outcome = site.attempt(*strace, LEVELFLEET, *arguments)
    calls = trace.read_text()
    assert "boot_id" in calls and "jobs.sqlite" not in calls and "AF_INET" not in calls
    return outcome


def test_the_script_asks_for_a_gpu_unless_told_otherwise(site):
    for flags, gpus in (((), "gres:gpu:1"), (("--gres=none",), None)):
        number = site.run(*SBATCH, "--hold", *flags, *SCRIPT, site.home, "--set=name=slow")
        assert site.job(number).get("TresPerNode") == gpus
        site.run("scancel", number)


def test_the_login_node_shows_the_job_from_its_files(site, job):
    host = f"{training(site, job, restarts=0)} (Slurm job {job.number})"
    told = lambda: read_bulletin(Home(site.home))[0].values()  # noqa: E731
    until(lambda: any(job.checkpoint_steps for job in told()), PATIENCE)
    status = json.loads(traced(site, "status", job.id, "--json").stdout)
    assert (status["host"], status["state"]) == (host, "running")
    assert 0 < status["steps"] <= steps_of(job) and status["workers"]
    listed = traced(site, "jobs").stdout
    assert job.id in listed and host in listed
    assert f"budget of {STEPS:,}" in traced(site, "logs", job.id).stdout


def test_the_login_node_changes_nothing_and_names_a_way_that_works(site, job):
    for command in (("cancel", job.id), ("delete", job.id), ("up",)):
        outcome = traced(site, *command)
        assert outcome.returncode and f"(Slurm job {job.number})" in outcome.stderr, outcome
    way = outcome.stderr.split("`")[-2].split()
    assert "bottleneck" in site.run(*way, LEVELFLEET, "profile", job.id)


def test_before_its_time_limit_it_saves_and_goes_on_on_another_node(site, job):
    (site.folder / "idea").rename(site.folder / "moved")  # a requeue reads none of it
    first = site.job(job.number)["BatchHost"]
    site.run("scontrol", "update", f"node={first}", "state=drain", "reason=test")
    minutes = int(site.job(job.number)["RunTime"].split(":")[1]) + 2
    site.run("scontrol", "update", f"job={job.number}", f"TimeLimit={minutes}")
    site.job_once(job.number, "PENDING", Restarts="1")
    stopped = json.loads(site.run(LEVELFLEET, "status", job.id, "--offline", "--json"))
    assert stopped["checkpoint_steps"] == stopped["steps"] == steps_of(job)
    saved = f"saved a checkpoint and stopped after {stopped['steps']:,} steps"
    assert saved in site.run(LEVELFLEET, "logs", job.id)
    assert training(site, job, restarts=1) != first
    site.run("scontrol", "update", f"node={first}", "state=resume")


def test_when_its_node_dies_another_takes_over_its_home(site, job):
    site.crash(dead := site.job(job.number)["BatchHost"])
    assert list(site.home.glob(f"owner.host={dead}*"))
    site.run("scontrol", "update", f"node={dead}", "state=down", "reason=test")
    assert training(site, job, restarts=2) != dead
    assert not list(site.home.glob(f"owner.host={dead}*"))


def test_it_goes_on_after_pre_emption(site, job):
    site.run(*SBATCH, "--partition=urgent", "--gres=gpu:1", "--wrap=true")
    training(site, job, restarts=3)


def test_a_cancelled_job_stays_cancelled_and_the_same_command_finishes_it(site, job):
    site.run("scancel", job.number)
    site.job_once(job.number, "CANCELLED", Restarts="3")
    assert not list(site.home.glob("owner.*"))

    (site.folder / "hurry").touch()
    (site.folder / "moved").rename(site.folder / "idea")
    site.run(
        *SBATCH, "--wait", "--gres=none", "--cpus-per-task=1", *SCRIPT, site.home, "--set=name=slow"
    )
    assert site.job(job.number)["JobState"] == "CANCELLED"
    (done,) = json.loads(site.run(LEVELFLEET, "jobs", "--offline", "--json"))
    assert (done["id"], done["state"]) == (job.id, "succeeded")
    assert [row["steps"] for row in metrics_in(job.folder)] == list(range(16, STEPS + 1, 16))
    with closing(sqlite3.connect(site.home / "jobs.sqlite")) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
