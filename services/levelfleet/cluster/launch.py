"""Runs a whole cluster, or one more machine of it, under a supervisor."""

import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from levelfleet.cluster import programs
from levelfleet.cluster.home import ClusterInfo, Home, ensure_token
from levelfleet.cluster.programs import LOOPBACK, Site
from levelfleet.cluster.supervisor import Supervisor
from levelfleet.coordinator.pool import ROLES
from levelfleet.errors import BadInput, ClusterError
from levelfleet.settings import Settings
from levelfleet.transport.rpc import Credentials, check_server_credentials, token_from_environment

DEFAULT_PORT = 7460
_NO_REDIS = "redis-server is not installed (apt-get install redis-server)"
# What is left of a Unix socket's 107 bytes once Ray has added its own folders.
_MAX_TEMP_PATH = 20


@dataclass(frozen=True)
class ClusterOptions:
    listen: str = LOOPBACK
    """HOST or HOST:PORT of the coordinator."""
    dashboard_port: int | None = None
    redis_url: str | None = None
    cpus: int | None = None
    gpus: int | None = None
    roles: tuple[str, ...] = ROLES


@contextmanager
def scratch_folder() -> Iterator[Path]:
    base = tempfile.gettempdir()
    base = base if len(base.encode()) <= _MAX_TEMP_PATH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="lf-", dir=base, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def run_cluster(
    home: Home,
    options: ClusterOptions,
    on_ready: Callable[[ClusterInfo], None] = lambda info: None,
    parent: int | None = None,
) -> None:
    """Returns once a signal, or the end of `parent`, has stopped the cluster."""
    settings = Settings.from_environment()
    name, port = split_address(options.listen)
    host = own_address(name)
    with home.owned(), scratch_folder() as scratch:
        if given := token_from_environment():
            check_server_credentials(Credentials.from_environment(given))
        token = ensure_token(home.token_file, given)
        check_server_credentials(Credentials.from_environment(token))
        place = Site(host, token, scratch, options.roles, options.cpus, options.gpus)
        ray_port, redis_port, spare_port, dashboard_port = programs.free_ports(host, 4)
        if not port:
            port = spare_port if programs.is_loopback(host) else DEFAULT_PORT
        # The dashboard can run any code, so it stays on loopback whatever else is opened.
        dashboard = f"{LOOPBACK}:{options.dashboard_port or dashboard_port}"
        for address in (f"{host}:{port}", dashboard):
            if programs.accepts(address):
                raise ClusterError(f"{address} is in use; choose another port")

        notes, plan = [], []
        if options.redis_url:
            weights_url = check_redis(options.redis_url)
        elif executable := programs.find_redis():
            plan.append(programs.redis_server(place, executable, redis_port))
            weights_url = programs.redis_url(f"{host}:{redis_port}", token)
        elif programs.is_loopback(host):
            weights_url = (scratch / "weights").as_uri()
            notes.append(f"{_NO_REDIS}, so weights pass through files")
        else:
            raise ClusterError(f"{_NO_REDIS}; several machines need it, or --redis-url")
        plan.append(programs.ray_head(place, ray_port, dashboard))
        plan.append(
            programs.coordinator(
                place,
                home.path,
                port=port,
                name=name,
                ray_address=f"{host}:{ray_port}",
                weights_url=weights_url,
            )
        )

        def announce() -> None:
            info = ClusterInfo(f"{name}:{port}", f"http://{dashboard}", notes=notes)
            home.announce(info)
            on_ready(info)

        Supervisor(plan, scratch, home.logs, settings.start_timeout, parent).run(announce)


def split_address(address: str) -> tuple[str, int | None]:
    host, colon, port = address.strip().partition(":")
    if not host or (colon and not (port.isdecimal() and 0 < int(port) < 65536)):
        raise BadInput(f"cannot read the address {address!r}; write HOST or HOST:PORT")
    return host, int(port) if colon else None


def own_address(name: str) -> str:
    """The IPv4 address for a name, which must be one of this machine's."""
    try:
        host = socket.gethostbyname(name)
        programs.free_ports(host, 1)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"{name} is not an address of this machine: {error}") from None
    if host == "0.0.0.0":
        raise BadInput("name the address by which other machines reach this one, not 0.0.0.0")
    return LOOPBACK if programs.is_loopback(host) else host


def check_redis(url: str) -> str:
    from levelfleet.transport.weights import UNREACHABLE, connect_redis

    try:
        parts = urlsplit(url)
        connection = connect_redis(url)
    except ValueError:
        raise BadInput("--redis-url must look like redis://:PASSWORD@HOST:PORT") from None
    if not parts.password and parts.hostname not in (None, "localhost", LOOPBACK, "::1"):
        raise BadInput("a Redis off loopback needs a password: redis://:PASSWORD@HOST:PORT")
    try:
        connection.ping()
    except UNREACHABLE as error:
        raise ClusterError(f"cannot use the Redis at {parts.hostname}: {error}") from None
    connection.close()
    return url
