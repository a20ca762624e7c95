"""docker-compose.yml on a real engine. The tests share one stack, until the last two."""

import json
import os
import shutil
import subprocess
import time
from functools import partial
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from levelfleet import Client, ClusterError, load_policy
from levelfleet.cluster.exposure import public_addresses
from tests.cluster import helpers
from tests.cluster.helpers import ENDLESS, STEADY, TINY, UPDATE, dashboard_actors, log_of
from tests.compose.stack import API, Stack, address_of, docker
from tests.ideas import write_idea

pytestmark = pytest.mark.timeout(1800)

IMAGE = os.environ.get("TEST_IMAGE", "levelfleet:test")
PAGE, DASHBOARD = "http://127.0.0.1:7461", "http://127.0.0.1:8265"
PATIENCE = 600
LASTING = STEADY | {"steps": 120 * UPDATE}
FIRST_PROCESS = "import psutil; print(min(child.pid for child in psutil.Process(1).children()))"
PROMETHEUS_QUERY = (
    "from urllib.request import urlopen;"
    "print(urlopen('http://prometheus:9090/api/v1/query?query=ray_levelfleet_tasks').read())"
)

until = partial(helpers.until, seconds=PATIENCE, pause=1)
once = partial(helpers.once, seconds=PATIENCE, pause=0.2)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    stack = Stack(
        tmp_path_factory.mktemp("compose"),
        LEVELFLEET_IMAGE=IMAGE,
        LEVELFLEET_ACTOR_CPUS=1,
        LEVELFLEET_START_TIMEOUT=PATIENCE,
        LEVELFLEET_WORKER_TIMEOUT=30,
        LEVELFLEET_HEAD_TIMEOUT=30,
    )
    try:
        stack.up()
        yield stack
    finally:
        (stack.folder / "containers.log").write_text(stack.compose("logs", "--timestamps"))
        stack.remove()


@pytest.fixture(scope="module")
def token(stack):
    return stack.compose("exec", "-T", "coordinator", "levelfleet", "token")


@pytest.fixture
def client(token, monkeypatch):
    monkeypatch.setenv("LEVELFLEET_RECONNECT_TIMEOUT", str(PATIENCE))
    with Client(API, token) as client:
        yield client
        for job in client.jobs():
            client.job(job.id).cancel()


@pytest.fixture(scope="module")
def undisturbed(token, tmp_path_factory):
    with Client(API, token) as client:
        return outcome_of(client.submit(LASTING), tmp_path_factory.mktemp("undisturbed"))


def outcome_of(job, folder):
    job.wait(timeout=PATIENCE)
    job.download(folder)
    return helpers.outcome_in(folder)


def under_way(client):
    job = client.submit(LASTING)
    once(job, lambda status: status.checkpoint_steps > 0)
    return job


def hosts_of(status, role):
    return {worker.host for worker in status.workers if worker.role == role}


def addresses(stack, service):
    return set(map(address_of, stack.containers(service)))


def fetch(url, token):
    request = Request(url, headers={"Authorization": f"Bearer {token}"})
    with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE) as response:
        return response.read().decode()


def trains_on_every_node(stack, client):
    """Once the nodes are all back, a job uses them."""
    job = client.submit(ENDLESS | {"resources": {"shard_size": 2}})

    def uses_all():
        actors, status = addresses(stack, "actor"), job.status()
        assert not status.done, log_of(job)
        return status.steps and hosts_of(status, "actor") == actors

    until(uses_all)
    return job


def test_a_job_runs_on_the_nodes_and_the_pages_show_it(stack, client, token, tmp_path):
    job = trains_on_every_node(stack, client)
    status = job.status()
    assert hosts_of(status, "learner") == addresses(stack, "learner")
    assert job.id in fetch(PAGE, token)
    steps = job.cancel().steps
    (policy,) = job.download(tmp_path / "policy.safetensors")
    assert load_policy(policy).metadata["steps"] == steps

    nodes = json.loads(fetch(f"{DASHBOARD}/api/v0/nodes", token))["data"]["result"]["result"]
    assert len({node["labels"]["levelfleet/machine"] for node in nodes}) == 1  # so one budget
    shown = dashboard_actors(DASHBOARD, token)
    for worker in status.workers:
        assert shown[worker.name]["class_name"] == f"Levelfleet{worker.role.title()}"
        log = fetch(
            f"{DASHBOARD}/api/v0/logs/file?suffix=err&actor_id={shown[worker.name]['actor_id']}",
            token,
        )
        assert job.id in log


def test_every_door_needs_the_secret_and_nothing_shows_it(stack, token):
    with pytest.raises(ClusterError, match="refused the token"):
        Client(API, "x" * 48).jobs()
    for url in (PAGE, f"{DASHBOARD}/api/v0/actors"):
        with pytest.raises(HTTPError, match=r"40[13]"):
            fetch(url, "x" * 48)
    assert "NOAUTH" in stack.compose("exec", "-T", "learner", "redis-cli", "-h", "redis", "ping")
    assert token not in stack.compose("logs") + stack.compose("top") + str(stack.containers())
    assert token not in stack.compose("exec", "-T", "learner", "grep", "-rha", "", "/logs")
    status = stack.compose("exec", "-T", "actor", "cat", "/proc/1/status")
    assert "Uid:\t10001\t" in status and "CapBnd:\t0000000000000000" in status


def test_with_docker_alone_a_user_submits_their_own_code_and_owns_the_results(stack, tmp_path):
    write_idea(work := tmp_path / "my ideas")
    git = ["git", "-C", work, "-c", "user.name=A", "-c", "user.email=a@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "An idea"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    work.chmod(0o700)
    if os.getuid() == 0:
        subprocess.run(["chown", "--recursive", "1234:5678", work], check=True)
    stack.set(LEVELFLEET_WORK=work)

    job = json.loads(stack.client("submit", "job.yaml", "--wait", "--json"))
    assert job["state"] == "succeeded"
    stack.client("report", job["id"], "--out", "report.html")
    stack.client("download", job["id"], "--out", "run")
    assert "<svg" in (work / "report.html").read_text()
    assert commit in (work / "run/spec.json").read_text()
    assert {row["episode_length"] for row in helpers.metrics_in(work / "run")} == {3}
    owners = {(path.stat().st_uid, path.stat().st_gid) for path in (work, *work.rglob("*"))}
    assert len(owners) == 1


def test_commands_in_the_coordinator_read_a_spec_and_write_files(stack, tmp_path):
    """That needs no shared folder, so it works with an engine on another machine."""
    inside = partial(stack.compose, "exec", "-T", "coordinator", "levelfleet")
    job = json.loads(inside("submit", "/dev/stdin", "--wait", "--json", input=json.dumps(TINY)))
    inside("download", job["id"], "--out", "policy.safetensors")
    stack.compose("cp", "coordinator:/home/levelfleet/policy.safetensors", tmp_path)
    assert load_policy(tmp_path / "policy.safetensors").metadata["steps"] == TINY["steps"]


@pytest.mark.parametrize("service", ["actor", "learner", "redis", "coordinator", "ray-head"])
def test_a_killed_container_comes_back_and_changes_no_result(
    stack, client, undisturbed, tmp_path, service
):
    victim = stack.containers(service)[0]
    # `docker kill` would count as the user's wish, and no restart would follow.
    pid = docker("exec", victim["Id"], "python", "-c", FIRST_PROCESS)
    job = under_way(client)
    subprocess.run(["docker", "exec", victim["Id"], "sh", "-c", f"kill -9 {pid}"])
    killed_at = time.time()
    assert outcome_of(job, tmp_path) == undisturbed
    assert job.status().finished_at > killed_at
    until(lambda: stack.containers(service)[0]["RestartCount"] > victim["RestartCount"])
    trains_on_every_node(stack, client).cancel()
    until(lambda: {each["State"]["Health"]["Status"] for each in stack.containers()} == {"healthy"})


def test_a_container_that_is_cut_off_and_comes_back_counts_nothing_twice(
    stack, client, undisturbed, tmp_path
):
    actor, network = stack.containers("actor")[0], f"{stack.name}_default"
    job = client.submit(LASTING)
    once(job, lambda status: status.checkpoint_steps and len(hosts_of(status, "actor")) == 2)
    docker("network", "disconnect", network, actor["Id"])
    try:
        steps = once(job, lambda _: f"on {address_of(actor)} w" in log_of(job), pause=0.5).steps
        until(lambda: job.status().steps > steps)
    finally:
        docker("network", "connect", network, actor["Id"])
    assert outcome_of(job, tmp_path) == undisturbed
    trains_on_every_node(stack, client)


def test_a_job_takes_up_new_actor_nodes_and_waits_when_it_has_none(stack, client):
    others = [each["Id"] for each in stack.containers("learner", "coordinator", "ray-head")]
    job = trains_on_every_node(stack, client)
    stack.set(LEVELFLEET_ACTORS=3)
    stack.up()
    actors = addresses(stack, "actor")
    assert len(actors) == 3
    once(job, lambda status: hosts_of(status, "actor") == actors)

    stack.compose("up", "--detach", "--no-recreate", "--scale", "actor=0")
    waiting = once(job, lambda status: status.waiting == "no actor node is available")
    assert (waiting.state, waiting.steps_per_second) == ("running", 0)
    stack.set(LEVELFLEET_ACTORS=1)
    stack.up()
    once(job, lambda status: status.steps > waiting.steps + 2 * UPDATE)
    assert [each["Id"] for each in stack.containers("learner", "coordinator", "ray-head")] == others


def test_down_saves_every_job_and_rays_logs_for_the_next_up(stack, client):
    job = client.submit(ENDLESS | {"checkpoint_every": 3600})
    status = once(job, lambda status: status.steps > 2 * UPDATE)
    stack.compose("down")
    stack.up()
    once(job, lambda now: now.steps > now.checkpoint_steps >= status.steps)
    stack.compose("cp", "coordinator:/logs", stack.folder)
    for worker in status.workers:
        logs = stack.folder.glob(f"logs/*-{worker.role}-{worker.host}-*/worker-*.err")
        assert any(job.id in log.read_text() and worker.name in log.read_text() for log in logs)


def test_prometheus_finds_our_metrics_and_down_with_volumes_leaves_nothing(stack):
    """To need no registry, this machine's Prometheus runs in our image, and Grafana idles."""
    if not (prometheus := shutil.which("prometheus")):
        pytest.skip("needs Prometheus")
    mount = f"{prometheus}:/usr/bin/prometheus:ro"
    services = {
        "prometheus": {"image": IMAGE, "entrypoint": ["prometheus"], "volumes": [mount]},
        "grafana": {"image": IMAGE, "init": True, "command": ["sleep", "infinity"]},
    }
    (stack.folder / "local.json").write_text(json.dumps({"services": services}))
    stack.set(COMPOSE_PROFILES="monitoring", COMPOSE_FILE="docker-compose.yml:local.json")
    stack.up()
    query = partial(stack.compose, "exec", "-T", "grafana", "python", "-c", PROMETHEUS_QUERY)
    until(lambda: "queued" in query(), pause=5)
    assert json.loads(stack.compose("exec", "-T", "grafana", "cat", "/panels/ray/ray.json"))
    stack.compose("down", "--volumes")
    assert not stack.leftovers()


@pytest.mark.skipif(bool(public_addresses()), reason="it would open Ray to the internet")
def test_a_second_host_joins_through_the_multi_host_override(stack):
    """The second host is a container on a network of its own, whose gateway is the first."""
    stack.remove()
    lan = f"{stack.name}-lan"
    docker("network", "create", lan)
    try:
        first = docker("network", "inspect", "--format={{(index .IPAM.Config 0).Gateway}}", lan)
        files = "docker-compose.yml:deploy/compose.multi-host.yml"
        stack.set(
            COMPOSE_FILE=files, COMPOSE_PROFILES=None, LEVELFLEET_HOST=first, LEVELFLEET_ACTORS=0
        )
        stack.up()
        token = stack.client("token")
        docker(
            *("run", "--detach", "--init", "--name", lan, "--network", lan, "--shm-size=512m"),
            *("-e", "LEVELFLEET_TOKEN", IMAGE, "levelfleet", "join", first, "--wait"),
            *("--role=actor", "--cpus=1"),
            env=os.environ | {"LEVELFLEET_TOKEN": token},
        )
        (second,) = json.loads(docker("container", "inspect", lan))
        with Client(first, token) as client:
            job = client.submit(ENDLESS)
            status = once(job, lambda status: status.steps > 2 * UPDATE)
            assert hosts_of(status, "learner") == {first}
            assert hosts_of(status, "actor") == {address_of(second)}
            assert job.id in fetch(PAGE, token)
        stack.client("cancel", job.id)
    finally:
        subprocess.run(["docker", "rm", "--force", lan], capture_output=True)
        stack.compose("stop")
        docker("network", "rm", lan)
