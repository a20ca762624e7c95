"""The coordinator as clients see it."""

import ipaddress
import json
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from levelfleet import BadInput, Client, ClusterError, JobFailed, run_serial
from levelfleet.store.home import Home
from levelfleet.transport.v1 import jobs_pb2, workers_pb2, workers_pb2_grpc
from tests.cluster.helpers import (
    ENDLESS,
    TINY,
    UPDATE,
    cluster_processes,
    dashboard_actors,
    log_of,
    metrics,
    once,
    weights,
)


def test_cancel_resume_and_extend_end_where_one_run_would(client, tmp_path):
    job = client.submit(ENDLESS)
    once(job, lambda status: status.steps > 0)
    with pytest.raises(BadInput, match="only one that has ended"):
        job.resume()
    cancelled = job.cancel()
    assert (cancelled.state, cancelled.workers) == ("cancelled", [])
    assert cancelled.checkpoint_steps == cancelled.steps > 0
    with pytest.raises(JobFailed, match="cancelled"):
        job.wait()
    with pytest.raises(BadInput, match="seed: cannot change"):
        job.resume(changes={"seed": 5})

    job.resume(steps=cancelled.steps + UPDATE)
    assert job.wait().steps == cancelled.steps + UPDATE
    with pytest.raises(BadInput, match="nothing left to do"):
        job.resume()
    job.resume(steps=cancelled.steps + 2 * UPDATE)
    result = job.wait()
    assert [row["steps"] for row in metrics(result)] == list(
        range(UPDATE, result.steps + 1, UPDATE)
    )
    straight = run_serial(TINY | {"steps": result.steps, "resources": {"device": "cpu"}}, tmp_path)
    assert weights(result.policy) == weights(straight.policy)


def test_jobs_share_the_cluster_and_yield_to_higher_priority(client):
    first, second = (client.submit(ENDLESS) for _ in range(2))
    for job in (first, second):
        once(job, lambda status: status.steps > 0)
    queued = client.submit(TINY)
    assert client.submit(TINY | {"priority": 5}).wait().steps == 3 * UPDATE
    assert "yielding to a job of higher priority" in log_of(second)
    once(second, lambda status: status.state == "running")
    status = queued.status()
    assert (status.state, status.waiting) == ("queued", "waiting for workers to come free")
    first.cancel()
    assert queued.wait().state == "succeeded"


def test_workers_stay_warm_and_show_their_roles_in_the_dashboard(client):
    client.submit(TINY).wait()
    before = {process.pid for process in cluster_processes(client.home)}
    workers = once(client.submit(ENDLESS), lambda status: status.steps > 0).workers
    assert sorted(worker.role for worker in workers) == ["actor", "actor", "learner"]
    assert {worker.pid for worker in workers} <= before
    shown = dashboard_actors(client.dashboard, Home(client.home).token())
    for worker in workers:
        assert worker.name.startswith(worker.role)
        assert shown[worker.name]["class_name"] == f"Levelfleet{worker.role.title()}"
        assert shown[worker.name]["pid"] == worker.pid


def test_everything_listens_on_loopback_and_weights_are_in_redis(client):
    import redis

    from levelfleet.cluster.programs import redis_password

    once(client.submit(ENDLESS), lambda status: status.steps > 0)
    listening = [
        (process.name(), connection.laddr)
        for process in cluster_processes(client.home)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) > 8
    for name, address in listening:
        assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback, name

    port = next(address.port for name, address in listening if name == "redis-server")
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url(f"redis://127.0.0.1:{port}").ping()
    password = redis_password(Home(client.home).token())
    assert redis.Redis("127.0.0.1", port, password=password).keys("levelfleet:weights:*")


def test_eight_actors_on_two_cores_run_and_name_what_is_missing(client):
    result = client.submit(TINY | {"resources": {"actors": 8, "shard_size": 1}}).wait()
    assert result.steps == 3 * UPDATE
    assert "8 actors need a CPU core and memory each, but the cluster has 2" in result.warnings[0]


def test_a_device_that_the_cluster_lacks_is_refused_at_submission(client):
    count = len(client.jobs())
    with pytest.raises(BadInput, match=r"resources\.device: cuda .* no learner node"):
        client.submit(TINY | {"resources": {"device": "cuda"}})
    assert len(client.jobs()) == count


def test_a_name_is_only_a_label(client):
    name = "../../é'; DROP TABLE jobs; -- [bold]<b>"
    result = client.submit(TINY | {"name": name}).wait()
    assert result.name == name
    assert Path(result.folder) == client.home / "jobs" / result.id


@pytest.mark.parametrize("path", ["../../token", "/etc/hostname", "checkpoints", "", "a\0b"])
def test_downloads_stay_inside_the_job_folder(client, path):
    job = client.submit(TINY)
    with pytest.raises(BadInput, match="has no file"):
        job.read(path)


@pytest.mark.parametrize("text", ["spec.json", '{"env": "procgen/mazes"}', "[" * 5000, "{}"])
def test_the_coordinator_checks_specs_itself(client, text):
    with pytest.raises(BadInput):
        client._connection.call("Submit", jobs_pb2.SubmitRequest(spec=text))


def test_a_repeated_request_makes_no_second_job(client):
    request = jobs_pb2.SubmitRequest(spec=json.dumps(TINY), request_id="sent twice")
    first, second = (client._connection.call("Submit", request) for _ in range(2))
    assert first.id == second.id


def test_unknown_jobs_and_timeouts_are_named(client):
    with pytest.raises(BadInput, match="there is no job 'nope'"):
        client.job("nope").wait()
    with pytest.raises(TimeoutError):
        client.submit(ENDLESS).wait(timeout=0.3)


def test_every_call_but_the_health_check_needs_the_token(client):
    with pytest.raises(ClusterError, match="refused the token"):
        Client(client.address, token="x" * 32).jobs()
    assert Client(client.address, token=Home(client.home).token()).jobs() is not None
    with grpc.insecure_channel(client.address, [("grpc.enable_http_proxy", 0)]) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError) as refusal:
            workers_pb2_grpc.WorkersStub(channel).Poll(workers_pb2.PollRequest())
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_home_has_one_owner(client):
    with pytest.raises(BadInput, match="a cluster already runs"):
        Client.local(client.home)


def test_a_name_or_the_start_of_an_id_stands_for_a_job(client):
    job = client.submit(ENDLESS | {"name": "one of a kind"})
    assert client.job("one of a kind").id == client.job(job.id[:8]).id == job.id
    assert client.prepare(ENDLESS | {"init_from": "one of a kind"}).init_from == job.id
    twin = client.submit(ENDLESS | {"name": "one of a kind"})
    with pytest.raises(BadInput, match=f"(?s)fits 2 jobs.*{twin.id}.*{job.id}"):
        client.job("one of a kind")


def test_a_job_is_labelled_while_it_runs_and_pruned_once_it_has_ended(client):
    job = client.submit(ENDLESS | {"tags": "draft"})
    next(status for status in job.watch() if status.steps)
    job.rename("keeper")
    assert job.tag("kept", remove="draft").tags == ["kept"]
    with pytest.raises(BadInput, match="is running"):
        job.prune(yes=True)
    job.cancel()
    (before,) = client.jobs(tag="kept", state="cancelled")
    (pruned,) = job.prune(yes=True)
    assert before.name == "keeper" and pruned.removed
    assert client.jobs(tag="kept")[0].disk_bytes == before.disk_bytes - pruned.freed_bytes
    with pytest.raises(BadInput, match="was pruned"):
        job.resume()
