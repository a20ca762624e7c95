"""`levelfleet compare`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import levelfleet
from levelfleet.cli.options import Address, AsJson, HomeDir
from levelfleet.cli.output import print_comparison, print_json, print_warnings


def compare(
    jobs: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]JOB[,JOB]...",
            help="Ids of evaluated jobs or of pipelines, or their folders. NAME= names a method.",
        ),
    ],
    suite: Annotated[str | None, Option(help="Which suite, where there are several.")] = None,
    interval: Annotated[
        str, Option(help="calibrated, or rliable: the narrower bootstrap that papers report.")
    ] = "calibrated",
    home: HomeDir = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Compare methods over seeds and games: IQM, optimality gap, probability of improvement."""
    from levelfleet.client.comparing import compare_jobs

    named = []
    for argument in jobs:
        name, _, listed = argument.rpartition("=")
        for job in listed.split(","):
            named.append((name or None, levelfleet.open_job(job, home, address)))
    comparison = compare_jobs(named, suite, interval)
    print_warnings(comparison.warnings)
    if as_json:
        print_json(asdict(comparison))
    else:
        print_comparison(comparison)
