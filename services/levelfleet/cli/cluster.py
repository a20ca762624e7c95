"""Commands that run a cluster."""

import logging
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from levelfleet.cli.options import Address, AsJson, Cpus, Firewalled, Gpus, HomeDir, RedisUrl
from levelfleet.cli.output import print_result, print_warnings, say, table
from levelfleet.core.errors import BadInput, ClusterError, require
from levelfleet.core.links import dashboard_link
from levelfleet.store.home import ClusterInfo, Home


def up(
    listen: Annotated[
        str,
        Option(
            metavar="HOST[:PORT]",
            help="The coordinator's address. Off loopback, other machines can join.",
        ),
    ] = "127.0.0.1",
    firewalled: Firewalled = False,
    dashboard_port: Annotated[
        int | None, Option(min=1, max=65535, help="Of Ray's dashboard. [default: a free one]")
    ] = None,
    page_port: Annotated[
        int | None, Option(min=1, max=65535, help="Of the live page. [default: the home's own]")
    ] = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    redis_url: RedisUrl = None,
    home: HomeDir = None,
    as_json: AsJson = False,
) -> None:
    """Run a cluster in the foreground. Ctrl-C saves every job and stops it."""
    require("ray")
    from levelfleet.cluster.launch import run_cluster

    logging.basicConfig(format="%(asctime)s %(message)s")
    folder = Home(home)

    def on_ready(info: ClusterInfo) -> None:
        print_warnings(info.notes)
        link = dashboard_link(info.dashboard, folder.token() or "")
        rows = [
            ("coordinator", info.address),
            ("live page", info.page),
            ("dashboard", link),
            ("home", folder.path),
            ("token", f"in {folder.token_file}; `{folder.command('token')}` prints it"),
        ]
        more = {"dashboard_link": link, "home": str(folder.path)}
        print_result(asdict(info) | more, table(rows), as_json)

    say(f"starting a cluster in {folder.path}")
    run_cluster(
        folder, on_ready, cpus, gpus, redis_url, listen, dashboard_port, page_port, firewalled
    )


def join(
    coordinator: Annotated[
        str | None, Argument(metavar="HOST[:PORT]", help="The cluster's coordinator.")
    ] = None,
    role: Annotated[
        list[str] | None, Option(metavar="actor|learner", help="What to host. [default: both]")
    ] = None,
    listen: Annotated[
        str | None,
        Option(
            metavar="HOST",
            envvar="LEVELFLEET_NODE_ADDRESS",
            help="This machine's address. [default: the one that faces the coordinator]",
        ),
    ] = None,
    firewalled: Firewalled = False,
    wait: Annotated[bool, Option("--wait", help="Waits for a cluster that is not up.")] = False,
    cpus: Cpus = None,
    gpus: Gpus = None,
    address: Address = None,
    home: HomeDir = None,
) -> None:
    """Add this machine to a cluster, whose token goes in $LEVELFLEET_TOKEN. Ctrl-C leaves it."""
    require("ray")
    from levelfleet.cluster.join import join_cluster
    from levelfleet.coordinator.scheduling.pool import ROLES
    from levelfleet.spec.values import blame, choose

    if not (target := coordinator or address):
        raise BadInput("name the coordinator: levelfleet join HOST:PORT")
    with blame("--role"):
        roles = tuple({choose(name, ROLES, "role"): None for name in role or ROLES})
    logging.basicConfig(format="%(asctime)s %(message)s")
    joined = f"joined {target} as {' and '.join(roles)}"
    logs = Home(home).logs / "ray"
    join_cluster(target, roles, listen, firewalled, cpus, gpus, wait, logs, lambda: say(joined))


def token(home: HomeDir = None, as_json: AsJson = False) -> None:
    """Print the token for the cluster's API, its live page and its Ray dashboard."""
    from levelfleet.transport.rpc import token_from_environment

    folder = Home(home)
    if not (found := folder.token() or token_from_environment()):
        raise ClusterError(f"{folder.path} has no token yet; a cluster makes one when it starts")
    print_result({"token": found}, found, as_json)
