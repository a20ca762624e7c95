"""Secrets stay secret, and what a peer sends cannot harm a job."""

import os
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import grpc
import psutil
import pytest
import zstandard

from levelfleet import Client, load_spec, run_serial
from levelfleet.cluster.addresses import LOOPBACK, accepts, free_ports
from levelfleet.cluster.programs import find_redis, redis_password
from levelfleet.core.unroll import ShardPosition
from levelfleet.core.versions import build_of
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.store.home import Home
from levelfleet.training.actor.actor import Actor
from levelfleet.training.task import Task
from levelfleet.transport.codec import encode_unroll
from levelfleet.transport.rpc import Credentials, open_channel
from levelfleet.transport.v1 import unrolls_pb2, unrolls_pb2_grpc, workers_pb2, workers_pb2_grpc
from tests.cluster.helpers import (
    ENDLESS,
    TINY,
    UPDATE,
    cluster_processes,
    command,
    log_of,
    once,
    outcome_in,
    start_up,
    until,
)

BOMB = zstandard.compress(bytes(2**28))


def orders_of(client, job, credentials):
    """The name of one of the job's actors, and what the coordinator has told it."""
    status = once(job, lambda status: status.steps > 0)
    name = next(worker.name for worker in status.workers if worker.role == "actor")
    with open_channel(client.address, credentials) as channel:
        request = workers_pb2.PollRequest(worker=name, revision=-1)
        orders = workers_pb2_grpc.WorkersStub(channel).Poll(request, metadata=credentials.metadata)
    return name, orders.assignments[0]


def refusal(address, credentials, *messages):
    with open_channel(address, credentials) as channel, pytest.raises(grpc.RpcError) as error:
        stub = unrolls_pb2_grpc.UnrollsStub(channel)
        list(stub.Exchange(iter(messages), metadata=credentials.metadata, timeout=30))
    return error.value.code(), error.value.details()


def spoilt_unrolls(unroll):
    def copy(**changes):
        message = unrolls_pb2.Unroll.FromString(unroll.SerializeToString())
        for name, value in changes.items():
            setattr(message, name, value)
        return message

    lying, huge, partial = copy(), copy(), copy()
    lying.arrays["frames"].zstd = huge.arrays["frames"].zstd = BOMB
    huge.arrays["frames"].shape[:] = [2**28]
    del partial.arrays["rewards"]
    return {
        "its size is not that of its shape": lying,
        "the limit is": huge,
        "missing or unknown arrays": partial,
        "shard state unpacks to more than": copy(state=BOMB),
        "shard state cannot be unpacked": copy(state=zstandard.compress(b"no state")),
        "another attempt": copy(attempt=99),
    }


def test_bad_unrolls_and_strangers_are_refused_without_harm(client, tmp_path):
    actor = Actor(Task(load_spec(ENDLESS)), lambda: None)
    actor.open(0, ShardPosition())
    honest = actor.roll_out([0])[0]
    credentials, job = Credentials(Home(client.home).token()), client.submit(ENDLESS)
    name, orders = orders_of(client, job, credentials)
    task, attempt, learner = orders.attempt.task, orders.attempt.number, orders.learner_address
    hello = unrolls_pb2.Hello(
        task=task, attempt=attempt, actor=name, env_build=build_of(ProcgenSpec.libraries)
    )
    opening = unrolls_pb2.ActorMessage(hello=hello)

    assert refusal(learner, Credentials("x" * 32), opening)[0] == grpc.StatusCode.UNAUTHENTICATED
    for words, unroll in spoilt_unrolls(encode_unroll(honest, task, attempt)).items():
        code, text = refusal(learner, credentials, opening, unrolls_pb2.ActorMessage(unroll=unroll))
        assert code == grpc.StatusCode.INVALID_ARGUMENT and words in text
    steps = job.status().steps
    once(job, lambda status: status.steps > steps + 2 * UPDATE)
    result = job.cancel()
    plain = run_serial(TINY | {"steps": result.steps, "resources": {"device": "cpu"}}, tmp_path)
    assert outcome_in(result.folder) == outcome_in(plain.folder)
    assert log_of(job).count("refused an unroll") == 6 and "attempt 2" not in log_of(job)


def test_silent_peers_take_no_threads_from_a_server(client):
    credentials, job = Credentials(Home(client.home).token()), client.submit(ENDLESS)
    _, orders = orders_of(client, job, credentials)
    released = threading.Event()
    with ExitStack() as stack:
        stack.callback(released.set)
        learner, coordinator = (
            stack.enter_context(open_channel(address, credentials))
            for address in (orders.learner_address, client.address)
        )
        exchange = unrolls_pb2_grpc.UnrollsStub(learner).Exchange
        save = workers_pb2_grpc.WorkersStub(coordinator).Save.future
        calls = [
            call(iter(released.wait, True), metadata=credentials.metadata)
            for call in (exchange, save)
            for _ in range(80)
        ]
        steps = job.status().steps
        once(job, lambda status: status.steps > steps + 1000)
        assert not any(call.done() for call in calls)
        assert job.cancel().state == "cancelled"


def test_secrets_stay_out_of_logs_job_folders_and_arguments(client):
    once(client.submit(ENDLESS), lambda status: status.steps > 0)
    token, processes = Home(client.home).token(), cluster_processes(client.home)
    scratch = next(Path(p.cwd()) for p in processes if p.name() == "raylet")
    files = [*client.home.rglob("*"), *scratch.glob("ray/session_2*/logs/**/*")]
    texts = {path: path.read_bytes() for path in files if path.is_file() and path.name != "token"}
    texts |= {process: " ".join(process.cmdline()).encode() for process in processes}
    assert any(getattr(place, "name", "") == "raylet.out" for place in texts)
    for secret in (token, redis_password(token)):
        assert not [place for place, text in texts.items() if secret.encode() in text]
    assert (client.home / "token").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "arguments",
    [("service", "redis"), ("service", "head"), ("service", "coordinator"), ("join", LOOPBACK)],
    ids=lambda arguments: " ".join(arguments),
)
def test_no_server_starts_without_a_token(arguments):
    names = ("ADDRESS", "RAY_ADDRESS", "REDIS_ADDRESS")
    places = {f"LEVELFLEET_{name}": f"{LOOPBACK}:{free_ports(LOOPBACK, 1)[0]}" for name in names}
    done = command(*arguments, env=os.environ | places, timeout=30)
    assert done.returncode == 2 and "needs a token of at least 16 characters" in done.stderr


@pytest.mark.slow
def test_an_existing_redis_is_used_and_its_password_leaves_the_arguments(tmp_path):
    (port,) = free_ports(LOOPBACK, 1)
    config = tmp_path / "redis.conf"
    config.write_text(f'bind {LOOPBACK}\nport {port}\nrequirepass hunter2-hunter2\nsave ""\n')
    url = f"redis://:hunter2-hunter2@{LOOPBACK}:{port}"
    with ExitStack() as stack:
        redis = stack.enter_context(subprocess.Popen([find_redis(), config], cwd=tmp_path))
        stack.callback(redis.kill)
        until(lambda: accepts(f"{LOOPBACK}:{port}"))
        wrong = command("up", "--home", tmp_path / "home", "--redis-url", url.replace("2@", "3@"))
        assert wrong.returncode == 1 and "cannot use the Redis" in wrong.stderr

        up = stack.enter_context(start_up(tmp_path / "home", "--redis-url", url))
        stack.callback(up.terminate)
        assert Client(home=tmp_path / "home").submit(TINY).wait().state == "succeeded"
        processes = cluster_processes(tmp_path / "home")
        assert "redis-server" not in [process.name() for process in processes]
        assert not [process for process in processes if "hunter2" in " ".join(process.cmdline())]
        assert len(psutil.Process(redis.pid).net_connections()) > 2
