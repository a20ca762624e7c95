"""Keeps Ray's ports off the internet.

On any address but loopback, Ray's head, raylets and workers listen on every interface, for IPv4
and IPv6. That is fixed in Ray's compiled code, so only a firewall can confine them.
"""

import socket
from ipaddress import ip_address

import psutil

from levelfleet.cluster.addresses import is_loopback
from levelfleet.core.errors import BadInput


def public_addresses() -> list[str]:
    """Those of an interface that is down count too: Ray would be there once it is up."""
    return [
        f"{each.address} on {interface}"
        for interface, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6) and ip_address(each.address).is_global
    ]


def refuse_exposure(host: str, firewalled: bool) -> None:
    """Call it before a Ray node starts at `host`."""
    if not (firewalled or is_loopback(host)) and (public := public_addresses()):
        raise BadInput(
            f"this machine has a public address ({', '.join(public)}), and Ray cannot be kept to "
            f"{host}: it listens on every interface, on ports of its own choosing. Once a firewall "
            "lets only the cluster's machines connect to them, pass --firewalled or set "
            "LEVELFLEET_FIREWALLED=1"
        )
