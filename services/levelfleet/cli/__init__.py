"""The command line. Commands import what they need when they run, so `--help` is quick."""

import sys

import typer

from levelfleet.cli import cluster, doctor, jobs, run
from levelfleet.cli.output import print_error
from levelfleet.errors import BadInput, LevelfleetError

app = typer.Typer(
    help="Train Procgen and Atari policies on an actor-learner cluster, down to one per level.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run, jobs.validate, cluster.up, cluster.token,
    jobs.submit, jobs.jobs, jobs.status, jobs.wait, jobs.logs, jobs.cancel, jobs.resume,
    jobs.download, doctor.doctor,
):  # fmt: skip
    app.command()(command)


def main() -> None:
    try:
        app(args=_command_first(sys.argv[1:]), prog_name="levelfleet")
    except LevelfleetError as error:
        print_error(str(error), as_json="--json" in sys.argv)
        sys.exit(2 if isinstance(error, BadInput) else 1)


def _command_first(arguments: list[str]) -> list[str]:
    """Lets the options that commands share also stand before the command."""
    start = 0
    while start < len(arguments):
        option = arguments[start].partition("=")[0]
        if option not in ("--home", "--address", "--json"):
            return [arguments[start], *arguments[:start], *arguments[start + 1 :]]
        start += 2 if arguments[start] in ("--home", "--address") else 1
    return arguments
