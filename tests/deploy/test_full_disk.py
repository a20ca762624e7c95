"""The job store on a real file system that another program keeps full."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from levelfleet.coordinator.ledger import STORE_NAME, Ledger
from levelfleet.records import Ending
from levelfleet.settings import Settings
from levelfleet.spec import load_spec
from tests.deploy.disks import fill
from tests.deploy.hosts import run


@pytest.fixture
def home(tmp_path):
    run("mount", "-t", "tmpfs", "-o", "size=64m", "home", tmp_path)
    yield tmp_path
    run("umount", "--lazy", tmp_path)


def lose_the_reserve_too(ledger):
    fill(ledger.home / "filler")
    (ledger.home / "reserve").unlink()
    fill(ledger.home / "filler")
    assert shutil.disk_usage(ledger.home).free == 0


@pytest.mark.parametrize("restarts", [0, 1])
def test_jobs_fail_and_are_cancelled_with_no_byte_free(home, restarts):
    ledger = Ledger(home, Settings())
    spec = {"kind": "experts", "env": {"id": "procgen/maze", "levels": "0-9999"}}
    large, small = ledger.submit(load_spec(spec)), ledger.submit(load_spec({"env": "procgen/maze"}))
    for _ in range(restarts):
        ledger.store.close()
        ledger = Ledger(home, Settings())
    attempt = ledger.start(*ledger.next_tasks(small))
    lose_the_reserve_too(ledger)

    for _ in range(3000):
        ledger.log(small, "warning", "many times what the write-ahead log holds")
    ledger.end(attempt, Ending("hopeless", "No space left on device"))
    ledger.cancel(large)

    ledger.store.close()
    os.truncate(home / "filler", 0)
    with closing(sqlite3.connect(home / STORE_NAME)) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        states = dict(store.execute("SELECT id, state FROM jobs"))
    assert states == {small: "failed", large: "cancelled"}


def test_the_room_is_taken_again_as_the_store_grows(home):
    ledger = Ledger(home, Settings())
    job = ledger.submit(load_spec({"env": "procgen/maze"}))
    for _ in range(100):
        ledger.log(job, "info", "x" * 100_000)
    lose_the_reserve_too(ledger)
    ledger.log(job, "error", "x" * 500_000)
    ledger.cancel(job)
    assert ledger.job(job)["state"] == "cancelled"


def test_a_store_opens_on_a_full_disk(home):
    ledger = Ledger(home, Settings())
    job = ledger.submit(load_spec({"env": "procgen/maze"}))
    ledger.store.close()
    fill(home / "filler")
    ledger = Ledger(home, Settings())
    ledger.cancel(job)
    assert ledger.job(job)["state"] == "cancelled"
