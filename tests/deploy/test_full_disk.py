"""The job store on a real file system that another program keeps full."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from levelfleet import Client, JobFailed, list_jobs, load_policy, run_serial
from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.core.errors import ClusterError
from levelfleet.core.records import Ending
from levelfleet.core.settings import Settings
from levelfleet.spec.job import load_spec
from levelfleet.store.home import Home
from levelfleet.store.jobs import STORE_NAME
from tests.cluster.helpers import STEADY, once, outcome_in, process_named
from tests.commands import refusal, succeeds
from tests.deploy.disks import fill, kept_full
from tests.deploy.hosts import run
from tests.store.test_naming import QUICK


@pytest.fixture
def home(tmp_path):
    run("mount", "-t", "tmpfs", "-o", "size=64m", "home", tmp_path)
    yield tmp_path
    run("umount", "--lazy", tmp_path)


def fill_up(home):
    fill(home / "filler")
    assert shutil.disk_usage(home).free == 0


@pytest.mark.parametrize("restarts", [0, 1])
def test_jobs_fail_and_are_cancelled_with_no_byte_free(home, restarts):
    lifecycle = Lifecycle(home, Settings())
    spec = {"kind": "experts", "env": {"id": "procgen/maze", "levels": "0-9999"}}
    large, small = (
        lifecycle.submit(load_spec(spec)),
        lifecycle.submit(load_spec({"env": "procgen/maze"})),
    )
    for _ in range(restarts):
        lifecycle.store.close()
        lifecycle = Lifecycle(home, Settings())
    attempt = lifecycle.start(*lifecycle.next_tasks(small))
    fill_up(home)

    for _ in range(3000):
        lifecycle.job(small).log("warning", "many times what the write-ahead log holds")
    lifecycle.end(attempt, Ending("hopeless", "No space left on device"))
    lifecycle.cancel(large)

    lifecycle.store.close()
    os.truncate(home / "filler", 0)
    with closing(sqlite3.connect(home / STORE_NAME)) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        states = dict(store.execute("SELECT id, state FROM jobs"))
    assert states == {small: "failed", large: "cancelled"}


def test_the_room_is_taken_again_as_the_store_grows(home):
    lifecycle = Lifecycle(home, Settings())
    job = lifecycle.submit(load_spec({"env": "procgen/maze"}))
    for _ in range(100):
        lifecycle.job(job).log("info", "x" * 100_000)
    fill_up(home)
    lifecycle.job(job).log("error", "x" * 500_000)
    lifecycle.cancel(job)
    assert lifecycle.job(job)["state"] == "cancelled"


def test_a_store_opens_on_a_full_disk_after_a_crash_and_else_says_why_not(home):
    crashed = Lifecycle(home, Settings())
    job = crashed.submit(load_spec({"env": "procgen/maze"}))
    fill_up(home)
    (lifecycle := Lifecycle(home, Settings())).cancel(job)
    assert lifecycle.job(job)["state"] == "cancelled"
    crashed.store.close(), lifecycle.store.close()
    fill_up(home)
    with pytest.raises(ClusterError, match="the disk is full"):
        Lifecycle(home, Settings())


def cancelled_job(home, weights=0):
    """Its store is left open."""
    lifecycle = Lifecycle(home, Settings())
    lifecycle.cancel(job := lifecycle.submit(load_spec({"env": "procgen/maze"})))
    (home / "jobs" / job / "weights").write_bytes(bytes(weights))
    return lifecycle, job


def read_by_id(home, job, out):
    assert job in succeeds("jobs", "--offline", "--home", home)
    assert "cancelled" in succeeds("status", job, "--offline", "--home", home)
    assert "status.json" in succeeds("download", job, "--home", home, "--out", out / "copy")
    succeeds("report", job, "--home", home, "--out", out / "report.csv")
    assert job in (out / "report.csv").read_text()


def test_jobs_are_read_with_no_byte_free(home, tmp_path_factory):
    lifecycle, job = cancelled_job(home)
    lifecycle.store.close()
    fill_up(home)
    read_by_id(home, job, tmp_path_factory.mktemp("out"))


def test_delete_works_with_no_byte_free(home):
    lifecycle, job = cancelled_job(home, weights=100_000)
    with Home(home).owned():
        lifecycle.store.close()
    fill_up(home)
    succeeds("delete", job, "--home", home)
    assert list_jobs(home) == [] and not (home / "jobs" / job).exists()


def test_prune_works_with_no_byte_free(home):
    job = run_serial(QUICK, home)
    fill_up(home)
    succeeds("prune", "--yes", "--home", home)
    assert [path.suffix for path in Path(job.folder).glob("checkpoints/*")] == [".pruned"]
    assert shutil.disk_usage(home).free


@pytest.mark.parametrize("was_running", [False, True])
def test_a_read_only_home_is_read_by_id(home, tmp_path_factory, was_running):
    lifecycle, job = cancelled_job(original := tmp_path_factory.mktemp("original"))
    if not was_running:
        lifecycle.store.close()
    shutil.copytree(original, home, dirs_exist_ok=True)
    lifecycle.store.close()
    run("mount", "-o", "remount,ro", home)
    read_by_id(home, job, tmp_path_factory.mktemp("out"))
    assert "Read-only file system" in refusal("delete", job, "--home", home)


@pytest.mark.slow
def test_a_full_disk_fails_a_running_job_with_the_cause_and_it_resumes(
    network, home, undisturbed, tmp_path_factory
):
    with Client.local(home, cpus=1, gpus=0) as client:
        coordinator, job = process_named(home, "cluster.coordinator"), client.submit(STEADY)
        once(job, lambda status: status.checkpoint_steps > 0)
        with kept_full(home):
            with pytest.raises(JobFailed, match="No space left on device") as failure:
                job.wait(timeout=120)
            (policy,) = job.download(tmp_path_factory.mktemp("kept") / "policy.safetensors")
        assert load_policy(policy).metadata["steps"] >= failure.value.status.checkpoint_steps > 0
        job.resume()
        assert outcome_in(job.wait().folder) == undisturbed
        assert coordinator.is_running()
