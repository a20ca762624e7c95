"""`levelfleet service`: the commands that containers run."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from levelfleet.cli.options import Firewalled, HomeDir
from levelfleet.core.errors import require
from levelfleet.store.home import Home

service = Typer(
    help="Run one part of a cluster, as a container does.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@service.callback()
def _prepare() -> None:
    require("ray")
    logging.basicConfig(format="%(asctime)s %(message)s")


@service.command()
def secrets() -> None:
    """Write a token to $LEVELFLEET_TOKEN_FILE, unless it holds one."""
    from levelfleet.cluster.containers import make_secrets

    make_secrets()


@service.command()
def redis() -> None:
    """Run Redis, on the port of $LEVELFLEET_REDIS_ADDRESS."""
    from levelfleet.cluster.containers import run_redis

    run_redis()


@service.command()
def head(
    dashboard: Annotated[
        str, Option(metavar="HOST:PORT", help="Where it listens.")
    ] = "127.0.0.1:8265",
    firewalled: Firewalled = False,
) -> None:
    """Run Ray's head, on the port of $LEVELFLEET_RAY_ADDRESS, with its dashboard."""
    from levelfleet.cluster.containers import run_head

    run_head(dashboard, firewalled)


@service.command()
def coordinator(
    page: Annotated[str, Option(metavar="HOST:PORT", help="The live page.")] = "127.0.0.1:7461",
    dashboard_url: Annotated[str, Option(help="What the page links to.")] = "http://127.0.0.1:8265",
    firewalled: Firewalled = False,
    home: HomeDir = None,
) -> None:
    """Run the coordinator, which others reach at $LEVELFLEET_ADDRESS."""
    from levelfleet.cluster.containers import run_coordinator

    run_coordinator(Home(home), page, dashboard_url, firewalled)


@service.command()
def panels(folder: Path) -> None:
    """Write Ray's Grafana dashboard into a folder."""
    from levelfleet.cluster.containers import write_panels

    write_panels(folder)


@service.command()
def check(
    part: Annotated[str, Argument(help="redis, head, coordinator, learner or actor")],
) -> None:
    """Exit with 0 if this container's part is healthy."""
    from levelfleet.cluster.containers import check_health
    from levelfleet.spec.values import blame, choose

    with blame("PART"):
        part = choose(part, ("redis", "head", "coordinator", "learner", "actor"), "part")
    check_health(part)
