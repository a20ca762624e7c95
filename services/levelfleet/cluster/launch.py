"""Runs a whole cluster on this machine, under a supervisor."""

from collections.abc import Callable
from urllib.parse import urlsplit

from levelfleet.cluster import addresses, programs
from levelfleet.cluster.addresses import DEFAULT_PORT, LOOPBACK, accepts, free_ports, is_loopback
from levelfleet.cluster.exposure import refuse_exposure
from levelfleet.cluster.gpu_check import claim_gpus
from levelfleet.cluster.programs import Site
from levelfleet.cluster.supervisor import Supervisor
from levelfleet.coordinator.scheduling.pool import ROLES
from levelfleet.core.errors import BadInput, ClusterError
from levelfleet.store.home import ClusterInfo, Home, ensure_token
from levelfleet.transport.rpc import Credentials, check_server_credentials, token_from_environment

_NO_REDIS = "redis-server is not installed (apt-get install redis-server)"


def run_cluster(
    home: Home,
    on_ready: Callable[[ClusterInfo], None],
    cpus: int | None,
    gpus: int | None,
    redis_url: str | None,
    listen: str = LOOPBACK,
    dashboard_port: int | None = None,
    page_port: int | None = None,
    firewalled: bool = False,
    parent: int | None = None,
) -> None:
    """Returns once a signal, or the end of the process `parent`, has stopped the cluster."""
    name, port = addresses.split_address(listen)
    host = addresses.own_address(name)
    refuse_exposure(host, firewalled)
    gpus = claim_gpus(gpus)
    with home.owned(), programs.scratch_folder() as scratch:
        home.replace_scratch(scratch)
        if given := token_from_environment():
            check_server_credentials(Credentials.from_environment(given))
        token = ensure_token(home.token_file, given)
        check_server_credentials(Credentials.from_environment(token))
        site = Site(host, token, scratch, ROLES, cpus, gpus)
        ray_port, redis_port, spare_port, spare_dashboard = free_ports(host, 4)
        notes, plan = [], []
        if not page_port:  # the same at each start, so that an open tab finds the page again
            usual, page_port = addresses.steady_port(bytes(home.path))
            if page_port != usual:
                notes.append(f"port {usual} is in use, so the live page is on {page_port}")
        port = port or (spare_port if is_loopback(host) else DEFAULT_PORT)
        # The dashboard can run any code, so it stays on loopback whatever else is opened.
        dashboard = f"{LOOPBACK}:{dashboard_port or spare_dashboard}"
        page = f"{LOOPBACK}:{page_port}"
        for address in (f"{host}:{port}", dashboard, page):
            if accepts(address):
                raise ClusterError(f"{address} is in use; choose another port")

        if redis_url:
            weights_url = check_redis(redis_url, shared=not is_loopback(host))
        elif executable := programs.find_redis():
            plan.append(programs.redis_server(site, executable, redis_port))
            weights_url = programs.redis_url(f"{host}:{redis_port}", token)
        elif is_loopback(host):
            weights_url = (scratch / "weights").as_uri()
            notes.append(f"{_NO_REDIS}, so weights pass through files")
        else:
            raise ClusterError(f"{_NO_REDIS}; several machines need it, or --redis-url")
        info = ClusterInfo(
            f"{name}:{port}", f"http://{dashboard}", notes=notes, page=f"http://{page}"
        )
        coordinator = programs.coordinator(
            site,
            home.path,
            port=port,
            name=name,
            ray_address=f"{host}:{ray_port}",
            weights_url=weights_url,
            page=page,
            dashboard=info.dashboard,
        )
        plan += [programs.ray_head(site, ray_port, dashboard), coordinator]

        def announce() -> None:
            home.announce(info)
            on_ready(info)

        Supervisor(plan, scratch, home.logs, parent).run(announce)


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
