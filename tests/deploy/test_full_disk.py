"""The job store on a real file system that another program keeps full."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from levelfleet.client.offline import stored_jobs
from levelfleet.coordinator.lifecycle import STORE_NAME, Lifecycle
from levelfleet.core.records import Ending
from levelfleet.core.settings import Settings
from levelfleet.spec.job import load_spec
from levelfleet.store.disk import RESERVE_BYTES
from levelfleet.store.home import Home
from tests.commands import refusal, succeeds
from tests.deploy.disks import fill
from tests.deploy.hosts import run


@pytest.fixture
def home(tmp_path):
    run("mount", "-t", "tmpfs", "-o", "size=64m", "home", tmp_path)
    yield tmp_path
    run("umount", "--lazy", tmp_path)


def lose_the_reserve_too(lifecycle):
    fill(lifecycle.home / "filler")
    (lifecycle.home / "reserve").unlink()
    fill(lifecycle.home / "filler")
    assert shutil.disk_usage(lifecycle.home).free == 0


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
    lose_the_reserve_too(lifecycle)

    for _ in range(3000):
        lifecycle.log(small, "warning", "many times what the write-ahead log holds")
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
        lifecycle.log(job, "info", "x" * 100_000)
    lose_the_reserve_too(lifecycle)
    lifecycle.log(job, "error", "x" * 500_000)
    lifecycle.cancel(job)
    assert lifecycle.job(job)["state"] == "cancelled"


def test_a_store_opens_on_a_full_disk(home):
    lifecycle = Lifecycle(home, Settings())
    job = lifecycle.submit(load_spec({"env": "procgen/maze"}))
    lifecycle.store.close()
    fill(home / "filler")
    lifecycle = Lifecycle(home, Settings())
    lifecycle.cancel(job)
    assert lifecycle.job(job)["state"] == "cancelled"


def cancelled_job(home, weights=0):
    """Its lifecycle is left open."""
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


def test_reading_leaves_the_reserve_to_delete(home, tmp_path_factory):
    lifecycle, job = cancelled_job(home)
    lifecycle.store.close()
    fill(home / "filler")
    read_by_id(home, job, tmp_path_factory.mktemp("out"))
    assert (home / "reserve").stat().st_size == RESERVE_BYTES
    fill(home / "filler")
    succeeds("delete", job, "--home", home)
    assert stored_jobs(Home(home)) == []


def test_delete_works_with_no_byte_free_and_no_reserve(home):
    lifecycle, job = cancelled_job(home, weights=100_000)
    with Home(home).owned():
        lifecycle.store.close()
    lose_the_reserve_too(lifecycle)
    succeeds("delete", job, "--home", home)
    assert stored_jobs(Home(home)) == [] and not (home / "jobs" / job).exists()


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
