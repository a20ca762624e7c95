"""Reading addresses, and finding this machine's own."""

import ipaddress
import socket
import zlib
from contextlib import ExitStack, suppress

from levelfleet.core.errors import BadInput, ClusterError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 7460
# Below those that Linux hands out by itself, so that nothing takes one by chance.
_STEADY_PORTS = range(20_000, 30_000)


def split_address(address: str) -> tuple[str, int | None]:
    host, colon, port = address.strip().partition(":")
    if not host or (colon and not (port.isdecimal() and 0 < int(port) < 65536)):
        raise BadInput(f"cannot read the address {address!r}; write HOST or HOST:PORT")
    return host, int(port) if colon else None


def with_port(address: str) -> str:
    """A coordinator's address, with the default port if it names none."""
    host, port = split_address(address)
    return f"{host}:{port or DEFAULT_PORT}"


def port_of(address: str) -> int:
    if not (port := split_address(address)[1]):
        raise BadInput(f"the address {address!r} needs a port; write HOST:PORT")
    return port


def own_address(name: str) -> str:
    """The IPv4 address for a name, which must be one of this machine's."""
    try:
        host = socket.gethostbyname(name)
        free_ports(host, 1)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"{name} is not an address of this machine: {error}") from None
    if host == "0.0.0.0":
        raise BadInput("name the address by which other machines reach this one, not 0.0.0.0")
    return LOOPBACK if is_loopback(host) else host


def address_facing(peer: str) -> str:
    """This machine's end of the route to HOST:PORT. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((split_address(peer)[0], port_of(peer)))
        return own_address(probe.getsockname()[0])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def free_ports(host: str, count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def steady_port(key: bytes) -> tuple[int, int]:
    """The loopback port that belongs to a key, and the first free one from there on."""
    start = zlib.crc32(key) % len(_STEADY_PORTS)
    for port in (*_STEADY_PORTS[start:], *_STEADY_PORTS[:start], 0):
        with suppress(OSError), socket.create_server((LOOPBACK, port)) as probe:
            return _STEADY_PORTS[start], probe.getsockname()[1]
    raise ClusterError(f"no port of {LOOPBACK} is free")


def accepts(address: str) -> bool:
    with suppress(OSError):
        socket.create_connection((split_address(address)[0], port_of(address)), 1).close()
        return True
    return False
