"""A home that several hosts see. `make test-slurm` does this with real runs on hosts of its own."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest

from levelfleet import BadInput, Client, ClusterError, open_job, run_serial
from levelfleet.client.serial import SerialRunner
from levelfleet.coordinator.bulletin import LOG_LINES, Bulletin
from levelfleet.core.settings import Settings
from levelfleet.store.claims import Claims
from levelfleet.store.home import ClusterInfo, Home
from tests.commands import attempt, refusal, succeeds

POLE = {"env": "gym/CartPole-v1", "algorithm": {"envs": 2, "rollout": 8}, "steps": 16}
NODE = "node7 (Slurm job 12)"
# It owns a home, and ends on a line of input.
OWNER = """
import socket, sys
from levelfleet.store.home import Home
socket.gethostname = lambda: "node7"
with Home(sys.argv[1]).owned():
    print(flush=True)
    input()
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LEVELFLEET_HOME", str(tmp_path / "a home"))
    monkeypatch.setenv("LEVELFLEET_HEARTBEAT", "0.05")
    return Home()


def make_lock_local(home):
    """From now on, we lock another file than the owner does."""
    (home.path / "lock").unlink()
    (home.path / "lock").touch()


@contextmanager
def on_a_node(home):
    with ExitStack() as stack:
        with (
            patch("socket.gethostname", lambda: "node7"),
            patch.dict(os.environ, SLURM_JOB_ID="12"),
        ):
            runner = stack.enter_context(SerialRunner.open(home))
        make_lock_local(home)
        yield runner


@contextmanager
def silent_owner(home):
    """A node that was suspended or killed long ago, on a file system whose locks are local."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER, home.path], **pipes) as owner:
        owner.stdout.readline()
        owner.send_signal(signal.SIGSTOP)
        os.waitpid(owner.pid, os.WUNTRACED)
        make_lock_local(home)
        os.utime(next(home.path.glob("owner.*")), (0, time.time() - 3600))
        try:
            yield owner
        finally:
            owner.kill()


@contextmanager
def keeping_to_files():
    with (
        patch.object(sqlite3, "connect", side_effect=AssertionError("it opened the store")),
        patch(
            "levelfleet.client.connection.open_channel", side_effect=AssertionError("it dialled")
        ),
        patch("socket.create_connection", side_effect=AssertionError("it dialled")),
    ):
        yield


def publish(runner):
    Bulletin(runner.lifecycle.store, Settings()).publish(dict)


def test_another_host_reads_every_job_from_files(home, tmp_path):
    done, seen = run_serial(POLE | {"name": "done"}), []
    with on_a_node(home) as runner:
        home.announce(ClusterInfo("127.0.0.1:1", ""))
        job_id = runner.submit(POLE | {"name": "open", "steps": "1M", "checkpoint_every": 0.01})
        runner.run(job_id, seen.append, should_stop=lambda: any(each.steps for each in seen))
        publish(runner)
        truth = runner.status(job_id).to_dict()
        assert truth["steps"] and truth["state"] == "queued"
        with keeping_to_files():
            for flags in ((), ("--offline",)):
                status = json.loads(succeeds("status", job_id, "--json", *flags))
                assert status == truth | {"host": NODE}
                listed = json.loads(succeeds("jobs", "--json", *flags))
                assert [(job["id"], job.get("host")) for job in listed] == [
                    (done.id, None),
                    (job_id, NODE),
                ]
            assert NODE in succeeds("jobs") and NODE in succeeds("status", job_id)
            assert open_job(done.id).status() == done
            assert "with a budget of 1,000,000" in succeeds("logs", job_id)
            log = succeeds("logs", done.id, "--follow")
            assert "job succeeded" in log and "1,000,000" not in log
            succeeds("download", job_id, "--out", tmp_path / "copy")
            assert open_job(tmp_path / "copy").status().steps == truth["steps"]
            succeeds("report", job_id, done.id, "--out", tmp_path / "report.html")
            for command in ("status", "logs", "download", "delete"):
                assert "there is no job" in refusal(command, "j0000000000")
    assert "host" not in json.loads(succeeds("status", job_id, "--offline", "--json"))
    assert not [*home.path.glob("owner.*"), *home.path.glob("progress.*")]


def test_a_pipeline_and_a_long_log_are_read_from_files(home):
    with on_a_node(home) as runner:
        job_id = runner.submit({"kind": "pipeline", "jobs": {"a": POLE, "b": POLE}})
        with keeping_to_files():
            assert open_job(job_id).status().host == NODE  # before the owner has said anything
        child = runner.lifecycle.job(job_id).children()[0]
        with runner.lifecycle.store.transaction():
            for number in range(LOG_LINES):
                child.log("info", f"line {number}")
        publish(runner)
        with keeping_to_files():
            assert [job.state for job in open_job(job_id).status().jobs] == ["queued"] * 2
            log = attempt("logs", job_id)
    assert f"a: line {LOG_LINES - 1}" in log.out
    assert f"only its last {LOG_LINES} log lines" in log.err


def test_another_host_changes_nothing_and_says_where_to_go(home, tmp_path):
    done = run_serial(POLE)
    (spec := tmp_path / "spec.json").write_text(json.dumps(POLE))
    with on_a_node(home), keeping_to_files():
        for command in (
            *((name, done.id) for name in ("cancel", "resume", "wait", "profile", "delete")),
            ("submit", spec),
            ("up", "--gpus=0"),
            ("run", "--serial", "--resume", done.id),
        ):
            outcome = attempt(*command)
            assert outcome.status and f"in use on {NODE}" in outcome.err, outcome
            assert "srun --overlap --jobid 12" in outcome.err
        with pytest.raises(ClusterError, match="in use on node7"):
            Client()
        assert open_job(done.id).status() == done


@pytest.mark.parametrize("address", ["localhost:1", "127.0.1.1:1"])
def test_no_name_of_loopback_is_dialled(home, address):
    with on_a_node(home), keeping_to_files():
        home.announce(ClusterInfo(address, ""))
        assert not home.cluster()
        assert home.or_free_sibling(beside_cluster=True).path.name == "a home-2"


def test_a_silent_owner_is_taken_over_and_ends_if_it_wakes(home):
    done = run_serial(POLE)
    store = os.open(home.path / "jobs.sqlite", os.O_RDONLY)
    with silent_owner(home) as owner:
        with keeping_to_files():
            listed = attempt("jobs")
        assert done.id in listed.out and "node7, which has gone silent" in listed.err
        assert run_serial(POLE).state == "succeeded"
        assert not os.fstat(store).st_nlink  # what the old owner has open is no longer the store
        owner.send_signal(signal.SIGCONT)
        assert owner.wait(120) == 1
    os.close(store)
    assert len(json.loads(succeeds("jobs", "--offline", "--json"))) == 2


def test_a_takeover_waits_until_the_claim_has_lapsed(home, monkeypatch):
    monkeypatch.setenv("LEVELFLEET_OWNER_TIMEOUT", "1")
    with silent_owner(home):
        (claim := next(home.path.glob("owner.*"))).touch()
        last_beat = claim.stat().st_mtime
        with home.owned():
            assert time.time() - last_beat > 1


def test_a_wrong_clock_does_not_take_over_a_live_owner(home):
    with on_a_node(home), patch("time.time", lambda: 4e9), keeping_to_files():
        assert home.foreign_owner()
        with pytest.raises(BadInput, match="in use on node7"), home.owned():
            pass


def test_a_claim_from_before_a_reboot_counts_for_nothing(home):
    with silent_owner(home), patch("socket.gethostname", lambda: "node7"):
        assert not (home.foreign_owner() or home.is_owned())


def test_of_hosts_that_come_at_once_no_two_own_the_home(home):
    home.path.mkdir()
    hosts, owners = 6, []
    start, tried = threading.Barrier(hosts), threading.Barrier(hosts)

    def come(number):
        (lock := home.path / f"lock{number}").touch()
        start.wait()
        with ExitStack() as stack:
            try:
                stack.enter_context(Claims(lock).held())
                owners.append(number)
            except BadInput as error:
                assert f"in use on {socket.gethostname()}" in str(error)
            tried.wait(120)

    with ThreadPoolExecutor(hosts) as pool:
        list(pool.map(come, range(hosts)))
    assert len(owners) == 1
