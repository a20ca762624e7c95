"""Commands that run a cluster."""

import logging
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from levelfleet.cli.options import AsJson, Cpus, Gpus, HomeDir, RedisUrl
from levelfleet.cli.output import print_json, print_table, print_warnings, say
from levelfleet.errors import ClusterError

if TYPE_CHECKING:
    from levelfleet.cluster.home import ClusterInfo


def up(
    listen: Annotated[
        str,
        Option(
            metavar="HOST[:PORT]",
            help="The coordinator's address. Off loopback, other machines can join.",
        ),
    ] = "127.0.0.1",
    dashboard_port: Annotated[
        int | None, Option(min=1, max=65535, help="[default: a free one]")
    ] = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    redis_url: RedisUrl = None,
    home: HomeDir = None,
    as_json: AsJson = False,
) -> None:
    """Run a cluster in the foreground. Ctrl-C saves every job and stops it."""
    from levelfleet.cluster.home import Home
    from levelfleet.cluster.launch import ClusterOptions, run_cluster

    logging.basicConfig(format="%(asctime)s %(message)s")
    folder = Home(home)

    def on_ready(info: "ClusterInfo") -> None:
        print_warnings(info.notes)
        if as_json:
            print_json(asdict(info) | {"home": str(folder.path)})
        else:
            print_table(
                [
                    ("coordinator", info.address),
                    ("dashboard", info.dashboard),
                    ("home", folder.path),
                    ("token", f"in {folder.token_file}; `levelfleet token` prints it"),
                ]
            )
        sys.stdout.flush()

    say(f"starting a cluster in {folder.path}")
    run_cluster(folder, ClusterOptions(listen, dashboard_port, redis_url, cpus, gpus), on_ready)


def token(home: HomeDir = None, as_json: AsJson = False) -> None:
    """Print the token for the cluster's API and its Ray dashboard."""
    from levelfleet.cluster.home import Home
    from levelfleet.transport.rpc import token_from_environment

    folder = Home(home)
    if not (found := folder.token() or token_from_environment()):
        raise ClusterError(f"{folder.path} has no token yet; a cluster makes one when it starts")
    if as_json:
        print_json({"token": found})
    else:
        print(found)
