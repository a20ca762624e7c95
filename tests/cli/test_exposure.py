"""Which machines may open a cluster. tests/deploy lists the sockets of real ones."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from levelfleet import BadInput
from levelfleet.cluster.exposure import refuse_exposure

# Private, link-local, and shared as by Tailscale.
PRIVATE = ("127.0.0.1", "10.0.0.5", "172.17.0.1", "100.64.0.1", "::1", "fd00::2", "fe80::1%eth0")


@pytest.fixture
def machine(monkeypatch):
    def give(*addresses):
        cards = [SimpleNamespace(family=psutil.AF_LINK, address="02:00:00:00:00:01")]
        for address in (*PRIVATE, *addresses):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            cards.append(SimpleNamespace(family=family, address=address))
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": cards})

    return give


@pytest.mark.parametrize("public", ["11.0.0.5", "2a00::5"])
def test_a_public_address_needs_a_firewall_off_loopback(machine, public):
    machine()
    refuse_exposure("10.0.0.5", firewalled=False)
    machine(public)
    refuse_exposure("127.0.0.1", firewalled=False)
    refuse_exposure("10.0.0.5", firewalled=True)
    for host in ("10.0.0.5", public):
        with pytest.raises(BadInput, match=rf"address \({public} on eth0\).* --firewalled"):
            refuse_exposure(host, firewalled=False)
