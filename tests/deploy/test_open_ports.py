"""What listens where on machines with a public address, which here leads nowhere."""

import re
import subprocess
from collections import Counter
from contextlib import ExitStack

import pytest

from levelfleet import Client
from tests.cluster.helpers import ENDLESS, once, until
from tests.deploy.hosts import Container, run

TOKEN = "a-token-that-both-machines-know"
PUBLIC = "11.0.0.5"


def public_host(network, address=PUBLIC):
    host = network.add_host()
    run(*host.enter, "ip", "link", "add", "outside", "up", "type", "bridge")
    run(*host.enter, "ip", "address", "add", address, "dev", "outside")
    return host


def listeners(host):
    """Each listening socket's address, program and pid."""
    table = subprocess.check_output([*host.enter, "ss", "-Hltunp"], text=True)
    return re.findall(r' (?:\[::ffff:)?(\S+?)]?:\d+ .*\(\("(.*?)",pid=(\d+)', table)


def wait_for_rays_agent(host):
    """It may open its ports after a job has begun."""
    until(
        lambda: {"127.0.0.1", "0.0.0.0"} <= {at for at, _, _ in listeners(host)}, 120, "Ray's agent"
    )


@pytest.fixture
def start(network, tmp_path):
    with ExitStack() as stack:

        def start(host, *arguments, **variables):
            (log := tmp_path / f"{host.name}.log").write_text("")
            variables = {f"LEVELFLEET_{n}": v for n, v in (variables | {"TOKEN": TOKEN}).items()}
            command = ["levelfleet", *arguments]
            container = Container(network, host, command, log=log, environment=variables)
            stack.callback(container.stop)
            return container

        yield start


def refuses(container, address=PUBLIC):
    return container.wait() == 2 and f"({address} on outside)" in container.log.read_text()


@pytest.mark.parametrize(
    ("command", "address"),
    [("up --listen {}", PUBLIC), ("service head", "2a00::5"), ("service coordinator", PUBLIC)],
)
def test_a_machine_with_a_public_address_refuses_to_open(network, start, command, address):
    host = public_host(network, address)
    arguments = command.format(host.address).split()
    assert refuses(start(host, *arguments, FIREWALLED=""), address)


@pytest.mark.slow
def test_only_ray_listens_beyond_the_given_address(network, start):
    first, second = public_host(network), public_host(network)
    up = start(first, "up", "--listen", first.address, "--cpus", "1", "--firewalled")
    until(lambda: ".localhost:" in up.log.read_text(), 300, f"the start of {up.log}")
    job = Client(first.address, TOKEN).submit(ENDLESS)
    assert refuses(start(second, "join", first.address, "--wait"))
    start(second, "join", first.address, "--role", "actor", "--cpus", "1", FIREWALLED="1")
    once(job, lambda status: status.steps and len({w.host for w in status.workers}) == 2, 300)

    for host in (first, second):
        wait_for_rays_agent(host)
        found = listeners(host)
        assert {address for address, _, _ in found} == {host.address, "127.0.0.1", "0.0.0.0", "*"}
        everywhere = Counter((name, pid) for at, name, pid in found if at in ("0.0.0.0", "*"))
        # Should the raylet ever keep to its address, no machine needs to be refused.
        assert "raylet" in {name for name, _ in everywhere}
        for (name, _), ports in everywhere.items():
            if not name.startswith(("gcs_server", "raylet", "ray::Dashboard")):
                # Ray opens one port in each worker, and in the coordinator.
                assert name.startswith(("ray::Levelfleet", "python")) and ports == 1
