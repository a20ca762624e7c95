"""Arguments and options that several commands take."""

from typing import Annotated, NamedTuple

from typer import Argument, Context, Option

import levelfleet
from levelfleet.store.home import Home


def complete_job_id(ctx: Context, incomplete: str) -> list[str]:
    folders = Home(ctx.params.get("home")).path.glob("jobs/j*")
    return sorted(folder.name for folder in folders if folder.name.startswith(incomplete))


def out_option(formats: str) -> object:
    return Option("--out", "-o", metavar="PATH", help=formats)


SpecPath = Annotated[str, Argument(metavar="SPEC", help="A job spec, as a YAML or JSON file.")]
JobId = Annotated[
    str,
    Argument(
        metavar="ID",
        help="The job's id, the start of its id, or its name.",
        autocompletion=complete_job_id,
    ),
]
JobIds = Annotated[list[str], Argument(metavar="ID...", autocompletion=complete_job_id)]
HomeDir = Annotated[
    str | None,
    Option(
        "--home",
        metavar="DIR",
        help="Holds all state. [default: $LEVELFLEET_HOME, or ~/.levelfleet]",
    ),
]
Address = Annotated[
    str | None,
    Option(
        "--address",
        metavar="HOST:PORT",
        envvar="LEVELFLEET_ADDRESS",
        help="A remote cluster. Its token goes in $LEVELFLEET_TOKEN.",
    ),
]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="A.B=VALUE", help="Overrides a field of the spec.")
]
AsJson = Annotated[bool, Option("--json", help="Prints one JSON document on stdout.")]
Offline = Annotated[bool, Option("--offline", help="Reads the home, whatever --address says.")]
States = Annotated[
    list[str] | None,
    Option("--state", metavar="STATE", help="queued, running, succeeded, failed or cancelled."),
]
Tags = Annotated[list[str] | None, Option("--tag", metavar="TAG", help="Only jobs with this tag.")]
Games = Annotated[
    list[str] | None, Option("--game", metavar="GAME", help="Such as maze, or procgen/maze.")
]
Methods = Annotated[
    list[str] | None, Option("--method", metavar="NAME", help="As a comparison names it.")
]
Cpus = Annotated[int | None, Option(min=1, max=4096, help="Cores to use. [default: all]")]
Gpus = Annotated[int | None, Option(min=0, max=64, help="GPUs to use. [default: all]")]
Firewalled = Annotated[
    bool,
    Option(
        "--firewalled",
        envvar="LEVELFLEET_FIREWALLED",
        help="Says that a firewall guards this machine's public addresses, where Ray listens too.",
    ),
]
RedisUrl = Annotated[
    str | None,
    Option(
        metavar="URL",
        envvar="LEVELFLEET_REDIS_URL",
        help="An existing Redis, as redis://:PASSWORD@HOST:PORT.",
    ),
]


class Place(NamedTuple):
    """Where jobs are. A command with a parameter `place` gets these fields as its options."""

    home: HomeDir = None
    address: Address = None

    @property
    def has_cluster(self) -> bool:
        return bool(self.address or Home(self.home).cluster())

    def connect(self) -> "levelfleet.Client":
        return levelfleet.Client(self.address, home=self.home)
