"""Arguments and options that several commands take."""

from typing import Annotated

from typer import Argument, Context, Option

from levelfleet.store.home import Home


def complete_job_id(ctx: Context, incomplete: str) -> list[str]:
    folders = Home(ctx.params.get("home")).path.glob("jobs/j*")
    return sorted(folder.name for folder in folders if folder.name.startswith(incomplete))


SpecPath = Annotated[str, Argument(metavar="SPEC", help="A job spec, as a YAML or JSON file.")]
JobId = Annotated[str, Argument(metavar="ID", help="The job's id.", autocompletion=complete_job_id)]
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
Cpus = Annotated[int | None, Option(min=1, max=4096, help="Cores to use. [default: all]")]
Gpus = Annotated[int | None, Option(min=0, max=64, help="GPUs to use. [default: all]")]
RedisUrl = Annotated[
    str | None,
    Option(
        metavar="URL",
        envvar="LEVELFLEET_REDIS_URL",
        help="An existing Redis, as redis://:PASSWORD@HOST:PORT.",
    ),
]
