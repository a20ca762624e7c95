"""Workers share what they import and give memory back, and the dashboard comes when called."""

import psutil
import pytest

from levelfleet import Client
from levelfleet.store.home import Home
from tests.cluster.helpers import (
    ENDLESS,
    TINY,
    dashboard_actors,
    once,
    process_named,
    survivors,
    until,
    weights,
)


def workers_of(job):
    return [psutil.Process(w.pid) for w in once(job, lambda status: status.steps > 0).workers]


def test_workers_are_forked_from_one_process(client):
    (server,) = {worker.parent() for worker in workers_of(client.submit(ENDLESS))}
    assert "levelfleet.cluster.ray_node" in server.parent().cmdline() and server.num_threads() == 1


@pytest.mark.slow
def test_without_the_fork_server_ray_starts_workers_that_give_the_same_weights(tmp_path):
    with Client.local(tmp_path, cpus=1, gpus=0) as client:
        forked = client.submit(TINY).wait()
        job = client.submit(ENDLESS)
        workers = workers_of(job)
        job.cancel()
        workers[0].parent().kill()
        until(lambda: not survivors(workers))
        assert weights(client.submit(TINY).wait().policy) == weights(forked.policy)
        assert {w.parent().name() for w in workers_of(client.submit(ENDLESS))} == {"raylet"}


@pytest.mark.slow
def test_a_dead_dashboard_disturbs_no_job_and_comes_back(client):
    workers, token = workers_of(client.submit(ENDLESS)), Home(client.home).token()
    before = dashboard_actors(client.dashboard, token)
    (dashboard := process_named(client.home, "levelfleet.cluster.dashboard")).kill()
    until(lambda: not dashboard.is_running())
    assert dashboard_actors(client.dashboard, token).keys() == before.keys()
    assert survivors(workers) == workers
