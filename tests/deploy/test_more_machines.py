"""Clusters that are open to other hosts, and `levelfleet join`."""

import datetime
import ipaddress
from contextlib import ExitStack

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from levelfleet import Client, ClusterError
from tests.cluster.helpers import ENDLESS, log_of, once, until
from tests.deploy.hosts import Container
from tests.ideas import UPDATE, write_idea

TOKEN = "a-token-that-both-machines-know"


def make_certificate(folder, address):
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=levelfleet"), datetime.datetime.now()
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=2))
        .not_valid_after(now + datetime.timedelta(days=2))
        .add_extension(names, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    folder.mkdir()
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
    return folder / "cert.pem"


def actor_hosts(status):
    return {worker.host for worker in status.workers if worker.role == "actor"}


@pytest.mark.slow
def test_a_machine_joins_a_running_job_over_tls(network, tmp_path, monkeypatch):
    first, second = network.add_host(), network.add_host()
    certificate = make_certificate(tmp_path / "tls", first.address)
    tls = {"LEVELFLEET_TLS_CERT": "/tls/cert.pem", "LEVELFLEET_TLS_KEY": "/tls/key.pem"}

    with ExitStack() as stack:

        def start(host, *arguments, token=TOKEN):
            container = Container(
                network,
                host,
                ["levelfleet", *arguments, "--cpus", "1"],
                log=tmp_path / f"{host.name}.log",
                environment=tls | {"LEVELFLEET_TOKEN": token},
                volumes=[(certificate.parent, "/tls", True)],
            )
            stack.callback(container.stop)
            return container

        up = start(first, "up", "--listen", first.address)
        until(lambda: "dashboard" in up.log.read_text(), 180, f"the start of {up.log}")
        with pytest.raises(ClusterError, match="cannot reach a coordinator"):
            Client(first.address, TOKEN).jobs()  # in plain text
        stranger = start(second, "join", first.address, token="x" * 32)
        assert stranger.wait() == 1 and "token is missing or wrong" in stranger.log.read_text()

        monkeypatch.setenv("LEVELFLEET_TLS_CA", str(certificate))
        job = Client(first.address, TOKEN).submit(ENDLESS)
        once(job, lambda status: status.steps > 0)
        joined = start(second, "join", first.address, "--role", "actor")
        steps = once(job, lambda status: len(actor_hosts(status)) == 2).steps
        status = once(job, lambda status: status.steps > steps + 2000)
        assert actor_hosts(status) == {first.address, second.address}
        assert joined.stop() == 0
        once(job, lambda status: actor_hosts(status) == {first.address})


@pytest.mark.slow
def test_own_code_reaches_a_machine_that_cannot_see_its_file(network, tmp_path):
    first, second = network.add_host(), network.add_host()
    with ExitStack() as stack:

        def start(host, *arguments):
            command = ["levelfleet", *arguments, "--cpus", "1"]
            log, environment = tmp_path / f"{host.name}.log", {"LEVELFLEET_TOKEN": TOKEN}
            container = Container(network, host, command, log=log, environment=environment)
            stack.callback(container.stop)
            return container

        up = start(first, "up", "--listen", first.address)
        until(lambda: "dashboard" in up.log.read_text(), 180, f"the start of {up.log}")
        client = Client(first.address, TOKEN)
        job = client.submit(write_idea(tmp_path / "idea", version=1), {"steps": "100M"})
        once(job, lambda status: status.steps > 0)
        job.cancel()
        edited = client.submit(write_idea(tmp_path / "idea", version=2))
        edited.wait()

        joined = start(second, "join", first.address, "--role", "actor")
        job.resume()
        status = once(job, lambda status: second.address in actor_hosts(status))
        assert joined.exec("test", "-e", str(tmp_path / "idea" / "idea.py")).returncode == 1
        (name,) = (worker.name for worker in status.workers if worker.host == second.address)
        until(lambda: f"{name}: version 1 is imported" in log_of(job))
        steps = job.status().steps
        once(job, lambda status: status.steps > steps + 20 * UPDATE)
        job.cancel()
        assert set(job.metrics()["episode_length"]) == {3}
        assert set(edited.metrics()["episode_length"]) == {4}
