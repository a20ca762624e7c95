"""How long a job has run and still will, on a clock that the tests move."""

import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from levelfleet.coordinator import timing
from levelfleet.coordinator.views import describe_job
from levelfleet.core.records import Ending, Progress
from levelfleet.store.jobs import STORE_NAME, Store
from levelfleet.store.migrations import MIGRATIONS
from levelfleet.transport.status import job_status
from tests.fleet import EXPERTS, TRAIN, Cluster, node

FOUR = EXPERTS | {"env": {"id": "procgen/maze", "levels": "0-3"}}
DAY = 86_400


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    return clock


@pytest.fixture
def cluster(tmp_path, clock):
    return Cluster(tmp_path)


def status(cluster):
    job = cluster.lifecycle.job(cluster.job)
    return job_status(describe_job(job, cluster.scheduler.activities(), details=True))


def report(cluster, group, steps, rate, cpu_seconds):
    cluster.lifecycle.report(group.attempt, Progress(steps, 0, rate, [], cpu_seconds))


@pytest.mark.parametrize("spec", [TRAIN, {"jobs": {"only": TRAIN}}])
def test_took_leaves_out_time_cancelled_queued_and_crashed(cluster, clock, tmp_path, spec):
    (group,) = cluster.run(spec, node("a"))
    clock.now += 10
    cluster.scheduler.cancel(job_id := cluster.job)
    cluster.scheduler.end(group, Ending("stopped"))
    clock.now += DAY
    assert (status(cluster).state, status(cluster).seconds_run) == ("cancelled", 10)

    cluster.lifecycle.resume(job_id, cluster.lifecycle.job(job_id).spec)
    clock.now += DAY
    (group,) = cluster.groups()
    clock.now += 5
    report(cluster, group, 100, 20, 5)
    clock.now += DAY

    (cluster := Cluster(tmp_path)).lifecycle.recover()
    cluster.job, (group,) = job_id, cluster.groups(node("a"))
    clock.now += 2
    cluster.scheduler.end(group, Ending("finished"))
    assert status(cluster).done and status(cluster).to_dict()["seconds_run"] == 17


def test_levels_that_run_side_by_side_count_once(cluster, clock):
    for group in cluster.run(FOUR, node("a")):
        clock.now += 3
        cluster.scheduler.end(group, Ending("finished"))
    assert status(cluster).seconds_run == 6


def test_experts_go_by_their_finished_levels_and_never_by_their_budget(cluster, clock):
    easy, hard = cluster.run(FOUR, node("a"))
    clock.now += 4
    for group in (easy, hard):
        report(cluster, group, 8000, 2000, 4)
    assert status(cluster).seconds_left is None

    cluster.scheduler.end(easy, Ending("finished", solved=True))
    cluster.groups()
    assert status(cluster).seconds_left == 3 * 8 / 2  # a level has cost 8 s, and there are 2 cores

    for _ in range(2):
        cluster.scheduler.end(cluster.groups()[-1], Ending("finished", solved=True))
    for spent, left in ((50, 50), (110, 10), (125, 0)):  # as long again, up to the cap of 120 s
        clock.now = spent
        report(cluster, hard, 2000 * spent, 2000, spent)
        assert status(cluster).seconds_left == left


@pytest.mark.parametrize(
    ("changes", "left"),
    [
        ({}, 90),
        ({"time_limit": 60}, 20),
        ({"kind": "experts", "env": {"id": "gym/CartPole-v1", "levels": [0]}}, 90),
    ],
)
def test_training_goes_by_its_speed_and_its_time_limit(cluster, clock, changes, left):
    spec = TRAIN | {"algorithm": {"name": "ppo", "envs": 8, "rollout": 125}, "steps": 100_000}
    (group,) = cluster.run(spec | changes, node("a"))
    assert status(cluster).seconds_left is None
    clock.now += 10
    report(cluster, group, 10_000, 1000, 20)
    assert status(cluster).seconds_left == left


def test_an_old_stores_jobs_get_their_time_from_their_logs(tmp_path):
    lines = [
        (90, "submitted"), (100, "attempt 1"), (130, "job cancelled"),
        (DAY, "resumed with a budget"), (DAY + 12, "job succeeded"),
    ]  # fmt: skip
    with closing(sqlite3.connect(tmp_path / STORE_NAME)) as old, old:
        old.executescript(f"{MIGRATIONS[3]} PRAGMA user_version = 3;")
        for job_id, started_at in (("ran", 100), ("never", None)):
            sql = """INSERT INTO jobs (id, name, kind, env, spec, priority, needs_gpu, task_budget,
                     warnings, submitted_at, started_at) VALUES (?, '', '', '', '{}', 0, 0, 0, '[]',
                     90, ?)"""
            old.execute(sql, (job_id, started_at))
            sql = f"INSERT INTO logs VALUES (NULL, '{job_id}', ?, 'info', ?)"
            old.executemany(sql, lines)
    with closing(Store(tmp_path)) as store:
        assert [store.job(job_id)["seconds_run"] for job_id in ("ran", "never")] == [42, 0]
