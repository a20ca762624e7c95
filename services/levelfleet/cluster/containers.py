"""One part of a cluster for each container. A part that dies ends its container, whose restart
policy brings it back.

Variables say where the parts are, so that all containers can share one environment.
"""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from levelfleet.cluster import programs
from levelfleet.cluster.addresses import LOOPBACK, accepts, own_address, port_of, with_port
from levelfleet.cluster.exposure import refuse_exposure
from levelfleet.cluster.health import HealthFile
from levelfleet.cluster.join import check_joined, describe_cluster
from levelfleet.cluster.launch import check_redis
from levelfleet.cluster.programs import Site
from levelfleet.cluster.supervisor import Program, Supervisor
from levelfleet.core.errors import BadInput, ClusterError
from levelfleet.core.files import write_atomically
from levelfleet.store.home import ClusterInfo, Home, ensure_token
from levelfleet.transport.rpc import Credentials, check_server_credentials, host_of


def make_secrets() -> None:
    """Every other secret is derived from the token."""
    path = Path(_variable("TOKEN_FILE"))
    try:
        ensure_token(path)
    except OSError as error:
        raise ClusterError(f"cannot write {path}: {error.strerror}") from None


def run_redis() -> None:
    if not (executable := programs.find_redis()):
        raise ClusterError("redis-server is not installed")
    port = port_of(_variable("REDIS_ADDRESS"))
    _run("redis", lambda site: [programs.redis_server(site, executable, port)])


def run_head(dashboard: str, firewalled: bool) -> None:
    refuse_exposure(_host(), firewalled)
    port = port_of(_variable("RAY_ADDRESS"))
    _run("head", lambda site: [programs.ray_head(site, port, dashboard)])


def run_coordinator(home: Home, page: str, dashboard_url: str, firewalled: bool) -> None:
    refuse_exposure(_host(), firewalled)
    address, head = with_port(_variable("ADDRESS")), _variable("RAY_ADDRESS")

    def plan(site: Site) -> list[Program]:
        if own_redis := os.environ.get("LEVELFLEET_REDIS_URL"):
            weights_url = check_redis(own_redis, shared=True)
        else:
            weights_url = programs.redis_url(_variable("REDIS_ADDRESS"), site.token)
        coordinator = programs.coordinator(
            site,
            home.path,
            port=port_of(address),
            name=host_of(address),
            ray_address=head,
            weights_url=weights_url,
            page=f"{host_of(page)}:{port_of(page)}",
            dashboard=dashboard_url,
            also_on_loopback=True,  # where `kubectl port-forward` connects
        )
        # Ray lets a process start workers only from one of its nodes.
        return [programs.ray_node(site, head), coordinator]

    with home.owned():
        _run("coordinator", plan, lambda: home.announce(ClusterInfo(address, dashboard="")))


def write_panels(folder: Path) -> None:
    """Ray's own Grafana dashboard, which its Metrics tab embeds, for this release of Ray."""
    from ray.dashboard.modules.metrics import grafana_dashboard_factory as factory

    try:
        panels = factory.generate_default_grafana_dashboard()[0]
        write_atomically(folder / "ray.json", panels.encode())
        folder.chmod(0o755)
    except OSError as error:
        raise ClusterError(f"cannot write in {folder}: {error.strerror}") from None


def check_health(part: str) -> None:
    """Raises unless this container's part does its job."""
    credentials, host = Credentials.from_environment(), _host()
    if part == "redis":
        own = f"{host}:{port_of(_variable('REDIS_ADDRESS'))}"
        check_redis(programs.redis_url(own, credentials.token))
    elif part == "head":
        if not accepts(f"{host}:{port_of(_variable('RAY_ADDRESS'))}"):
            raise ClusterError("Ray's head does not answer")
    elif part == "coordinator":
        # Not through its name, which may lead here only once this check has passed.
        address = with_port(_variable("ADDRESS"))
        describe_cluster(f"{host}:{port_of(address)}", credentials, host_of(address))
    else:
        check_joined(with_port(_variable("ADDRESS")), credentials, host, part)


def _run(
    part: str, plan: Callable[[Site], list[Program]], on_ready: Callable[[], None] = lambda: None
) -> None:
    credentials = Credentials.from_environment()
    check_server_credentials(credentials)
    with programs.scratch_folder() as scratch:
        chosen = plan(Site(_host(), credentials.token, scratch))
        health = HealthFile(partial(check_health, part))
        Supervisor(chosen, scratch, None).run(on_ready, False, health.renew)


def _host() -> str:
    if named := os.environ.get("LEVELFLEET_NODE_ADDRESS"):
        return own_address(named)
    with suppress(BadInput):
        return own_address(socket.gethostname())
    return LOOPBACK


def _variable(name: str) -> str:
    if not (value := os.environ.get(f"LEVELFLEET_{name}")):
        raise BadInput(f"this service needs the variable LEVELFLEET_{name}")
    return value
