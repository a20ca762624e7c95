"""The command line. Commands import what they need when they run, so `--help` is quick."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from typing import Any

import typer

from levelfleet.cli import (
    cluster,
    copies,
    housekeeping,
    jobs,
    listing,
    machine,
    run,
    showing,
    specs,
)
from levelfleet.cli.options import Place
from levelfleet.cli.output import print_json, reserve_stdout, say
from levelfleet.cli.services import service
from levelfleet.core.errors import BadInput, LevelfleetError, explain_missing_libraries

app = typer.Typer(
    help="Train Procgen and Atari policies on an actor-learner cluster, down to one per level.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add(command: Callable[..., None], name: str | None = None) -> None:
    """Typer cannot share a group of options, so `place` is spelled out for it, before --json."""
    parameters = list(signature(command).parameters.values())
    names = [each.name for each in parameters]
    if "place" in names:
        end = names.index("as_json") if "as_json" in names else len(names)
        parameters[end:end] = signature(Place).parameters.values()
        del parameters[names.index("place")]

    @wraps(command)
    def call(**options: Any) -> None:
        if "place" in names:
            options["place"] = Place(options.pop("home"), options.pop("address"))
        reserve_stdout()
        command(**options)

    call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    app.command(name)(call)


for command in (
    run.run, specs.validate, cluster.up, cluster.join, cluster.token,
    jobs.submit, listing.jobs, jobs.status, jobs.wait, jobs.logs, jobs.cancel, jobs.resume,
    jobs.profile, jobs.download, showing.compare,
    housekeeping.rename, housekeeping.tag, housekeeping.prune, housekeeping.delete,
    showing.report, showing.video, showing.play, showing.export, specs.schema, machine.doctor,
    machine.benchmark,
):  # fmt: skip
    _add(command)
_add(copies.fork)
_add(copies.import_job, "import")
_add(copies.trust)
_add(specs.list_catalogue, "list")
app.add_typer(service, name="service")


def main() -> None:
    _hide_redis_password()
    try:
        with explain_missing_libraries():
            app(args=_command_first(sys.argv[1:]), prog_name="levelfleet")
    except LevelfleetError as error:
        say("\n".join(f"error: {line}" for line in str(error).splitlines()))
        if "--json" in sys.argv:
            print_json({"error": str(error)})
        sys.exit(2 if isinstance(error, BadInput) else 1)


def _hide_redis_password() -> None:
    """Starts afresh with the URL in the environment, as any user can read a process's arguments."""
    arguments = sys.argv[1:]
    for place, argument in enumerate(arguments):
        option, equals, url = argument.partition("=")
        length = 1 if equals else 2
        url = url if equals else "".join(arguments[place + 1 : place + 2])
        if option == "--redis-url" and "@" in url:
            del arguments[place : place + length]
            launcher = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
            environment = os.environ | {"LEVELFLEET_REDIS_URL": url}
            os.execve(sys.executable, [sys.executable, *launcher, *arguments], environment)


def _command_first(arguments: list[str]) -> list[str]:
    """Lets the options that commands share also stand before the command."""
    start = 0
    while start < len(arguments):
        option = arguments[start].partition("=")[0]
        if option not in ("--home", "--address", "--json"):
            return [arguments[start], *arguments[:start], *arguments[start + 1 :]]
        start += 2 if arguments[start] in ("--home", "--address") else 1
    return arguments
