"""docker-compose.yml, with each service in namespaces of its own, used from outside."""

import errno
import socket
from urllib.error import HTTPError

import pytest
import redis

from levelfleet import Client, ClusterError, JobFailed, load_policy
from tests.cluster.helpers import (
    ENDLESS,
    STEADY,
    TINY,
    UPDATE,
    dashboard_actors,
    log_of,
    once,
    outcome_in,
    until,
)
from tests.deploy.compose import Compose, compose_config
from tests.deploy.disks import kept_full

API, DASHBOARD = "127.0.0.1:7460", "http://127.0.0.1:8265"


@pytest.fixture(scope="module")
def compose(network, tmp_path_factory):
    config = compose_config(LEVELFLEET_ACTOR_CPUS="1")
    project = Compose(config, network, tmp_path_factory.mktemp("compose"))
    try:
        project.up()
        yield project
    finally:
        project.down()


@pytest.fixture(scope="module")
def token(compose):
    return compose.exec("coordinator", "levelfleet", "token")


@pytest.fixture
def client(token):
    with Client(API, token) as client:
        yield client
        for job in client.jobs():
            client.job(job.id).cancel()


def outcome_of(job, folder):
    job.wait()
    job.download(folder)
    return outcome_in(folder)


def under_way(client):
    job = client.submit(STEADY)
    return job, once(job, lambda status: status.checkpoint_steps > 0)


def hosts_of(status, role):
    return {worker.host for worker in status.workers if worker.role == role}


def test_a_job_runs_on_the_nodes_and_the_dashboard_shows_it(compose, client, token, tmp_path):
    job = client.submit(ENDLESS)
    status = once(job, lambda status: status.steps > 0)
    for role in ("learner", "actor"):
        assert hosts_of(status, role) == {c.host.address for c in compose.containers[role]}
    shown = dashboard_actors(DASHBOARD, token)
    for worker in status.workers:
        assert shown[worker.name]["class_name"] == f"Levelfleet{worker.role.title()}"
        assert worker.device == "cpu"
    steps = job.cancel().steps
    (policy,) = job.download(tmp_path / "policy.safetensors")
    assert load_policy(policy).metadata["steps"] == steps


def test_every_door_needs_the_secret_and_nothing_shows_it(compose, token):
    with pytest.raises(ClusterError, match="refused the token"):
        Client(API, "x" * 48).jobs()
    with pytest.raises(HTTPError, match=r"40[13]"):
        dashboard_actors(DASHBOARD, "x" * 48)
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url(f"redis://{compose.containers['redis'][0].host.address}").ping()
    for container in (each for group in compose.containers.values() for each in group):
        assert token not in container.log.read_text()
        for process in container.processes():
            assert process.uids().effective == 10001
            assert token not in " ".join(process.cmdline())
    with pytest.raises(OSError) as error:
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM).connect(("10.78.0.1", 9))
    assert error.value.errno == errno.ENETUNREACH


def test_a_host_that_is_cut_off_and_comes_back_counts_nothing_twice(
    compose, client, undisturbed, tmp_path
):
    job, _ = under_way(client)
    host = compose.containers["actor"][0].host
    host.cut_off()
    try:
        steps = once(job, lambda _: f"on {host.address} w" in log_of(job), pause=0.3).steps
        once(job, lambda status: status.steps > steps)
    finally:
        host.reconnect()
    assert outcome_of(job, tmp_path) == undisturbed
    compose.wait_until_healthy("actor")
    again = client.submit(ENDLESS)
    once(again, lambda status: status.steps > 0 and host.address in hosts_of(status, "actor"))


def test_a_job_waits_for_actor_nodes_and_takes_up_new_ones(compose, client, undisturbed, tmp_path):
    job, _ = under_way(client)
    for container in compose.containers["actor"]:
        container.kill()
    compose.scale("actor", 0)
    waiting = once(job, lambda status: status.waiting == "no actor node is available")
    assert (waiting.state, waiting.steps_per_second) == ("running", 0)
    compose.scale("actor", 1)
    assert outcome_of(job, tmp_path) == undisturbed
    assert "no actor node is available; waiting for one" in log_of(job)


def test_a_full_disk_fails_the_job_with_the_cause_and_it_resumes(
    compose, client, undisturbed, tmp_path
):
    job, _ = under_way(client)
    with kept_full(compose.volumes["home"]):
        with pytest.raises(JobFailed, match="No space left on device") as failure:
            job.wait(timeout=120)
        (policy,) = job.download(tmp_path / "kept.safetensors")
    assert load_policy(policy).metadata["steps"] >= failure.value.status.checkpoint_steps > 0
    job.resume()
    assert outcome_of(job, tmp_path) == undisturbed
    assert compose.containers["coordinator"][0].starts == 1


@pytest.mark.slow
def test_restart_policies_bring_back_the_head_and_redis(compose, client, undisturbed, tmp_path):
    job, _ = under_way(client)
    for name in ("ray-head", "redis"):
        compose.containers[name][0].kill()
    until(lambda: compose.containers["ray-head"][0].starts == 2)
    assert outcome_of(job, tmp_path) == undisturbed
    # The job may have ended on the old workers; a new one needs the new head.
    until(lambda: compose.containers["coordinator"][0].starts > 1)
    assert client.submit(TINY).wait().state == "succeeded"


def test_down_saves_every_job_for_the_next_up(compose, client):
    job = client.submit(ENDLESS)
    steps = once(job, lambda status: status.steps > 2 * UPDATE).steps
    compose.down()
    for name in ("learner", "actor"):  # with no workers, the job stays as it was saved
        compose.services[name]["deploy"] = {"replicas": 0}
    compose.up()
    status = job.status()
    assert (status.state, status.waiting) == ("queued", "no learner or actor node is available")
    assert status.checkpoint_steps == status.steps >= steps
