"""Runs a whole cluster on this machine, under a supervisor."""

from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from levelfleet.cluster import programs
from levelfleet.cluster.addresses import (
    DEFAULT_PORT,
    LOOPBACK,
    accepts,
    free_ports,
    is_loopback,
    own_address,
    split_address,
)
from levelfleet.cluster.gpu_check import claim_gpus
from levelfleet.cluster.programs import Site
from levelfleet.cluster.supervisor import Supervisor
from levelfleet.coordinator.scheduling.pool import ROLES
from levelfleet.core.errors import BadInput, ClusterError
from levelfleet.core.settings import Settings
from levelfleet.store.home import ClusterInfo, Home, ensure_token
from levelfleet.transport.rpc import Credentials, check_server_credentials, token_from_environment

_NO_REDIS = "redis-server is not installed (apt-get install redis-server)"


@dataclass(frozen=True)
class ClusterOptions:
    listen: str = LOOPBACK
    """HOST or HOST:PORT of the coordinator."""
    dashboard_port: int | None = None
    redis_url: str | None = None
    cpus: int | None = None
    gpus: int | None = None
    roles: tuple[str, ...] = ROLES
    page_port: int | None = None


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
    gpus = claim_gpus(options.gpus)
    with home.owned(), programs.scratch_folder() as scratch:
        home.replace_scratch(scratch)
        if given := token_from_environment():
            check_server_credentials(Credentials.from_environment(given))
        token = ensure_token(home.token_file, given)
        check_server_credentials(Credentials.from_environment(token))
        place = Site(host, token, scratch, options.roles, options.cpus, gpus)
        ray_port, redis_port, spare_port, dashboard_port, page_port = free_ports(host, 5)
        if not port:
            port = spare_port if is_loopback(host) else DEFAULT_PORT
        # The dashboard can run any code, so it stays on loopback whatever else is opened.
        dashboard = f"{LOOPBACK}:{options.dashboard_port or dashboard_port}"
        page = f"{LOOPBACK}:{options.page_port or page_port}"
        for address in (f"{host}:{port}", dashboard, page):
            if accepts(address):
                raise ClusterError(f"{address} is in use; choose another port")

        notes, plan = [], []
        if options.redis_url:
            weights_url = check_redis(options.redis_url, shared=not is_loopback(host))
        elif executable := programs.find_redis():
            plan.append(programs.redis_server(place, executable, redis_port))
            weights_url = programs.redis_url(f"{host}:{redis_port}", token)
        elif is_loopback(host):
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
                page=page,
                dashboard=f"http://{dashboard}",
            )
        )

        def announce() -> None:
            info = ClusterInfo(
                f"{name}:{port}", f"http://{dashboard}", notes=notes, page=f"http://{page}"
            )
            home.announce(info)
            on_ready(info)

        Supervisor(plan, scratch, home.logs, settings.start_timeout, parent).run(announce)


def check_redis(url: str, shared: bool = False) -> str:
    """`shared` says that other machines will use the URL."""
    from levelfleet.transport.weights import UNREACHABLE, connect_redis

    try:
        parts = urlsplit(url)
        connection = connect_redis(url)
    except ValueError:
        raise BadInput("--redis-url must look like redis://:PASSWORD@HOST:PORT") from None
    is_local = parts.hostname in (None, "localhost", LOOPBACK, "::1")
    if shared and is_local:
        raise BadInput("--redis-url must name an address that the other machines can reach")
    if not (parts.password or is_local):
        raise BadInput("a Redis off loopback needs a password: redis://:PASSWORD@HOST:PORT")
    try:
        connection.ping()
    except UNREACHABLE as error:
        raise ClusterError(f"cannot use the Redis at {parts.hostname}: {error}") from None
    connection.close()
    return url
