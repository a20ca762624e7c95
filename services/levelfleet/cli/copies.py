"""Commands that make a job of another: from its checkpoint, or from its download."""

from typing import Annotated

from typer import Argument, Option

import levelfleet
from levelfleet.cli.jobs import conclude, follow
from levelfleet.cli.options import AsJson, JobId, Overrides, Place, complete_job_id
from levelfleet.cli.output import print_result, print_warnings, say
from levelfleet.cli.run import run
from levelfleet.store.home import Home


def fork(
    place: Place,
    source: Annotated[
        str,
        Argument(
            metavar="ID[@STEPS]",
            help="A job, and the step of a checkpoint. [default: its newest]",
            autocompletion=complete_job_id,
        ),
    ],
    overrides: Overrides = None,
    and_wait: Annotated[
        bool,
        Option("--wait", help="Shows progress until it ends, on a cluster of its own if need be."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Queue a new job that goes on from a checkpoint or a milestone, and print its id."""
    from levelfleet.spec.reading import read_overrides

    job = levelfleet.fork_job(source, read_overrides(overrides or ()), **place._asdict())
    status = job.status()
    if and_wait and isinstance(job, levelfleet.Job):
        say(f"job {job.id}")
        return conclude(follow(job), as_json)
    if and_wait:
        if status.done:
            return conclude(status, as_json)
        return run(resume=job.id, home=place.home, as_json=as_json)
    print_warnings(status.warnings)
    if not (status.done or isinstance(job, levelfleet.Job)):
        say(f"to train it: levelfleet run --resume {job.id} --home {Home(place.home).path}")
    print_result(status.to_dict(), job.id, as_json)


def import_job(
    place: Place,
    folder: Annotated[str, Argument(metavar="FOLDER", help="One that `download` wrote.")],
    trust_code: Annotated[
        bool, Option("--trust-code", help="Lets its code run, as `trust` would.")
    ] = False,
    new_id: Annotated[
        bool, Option("--new-id", help="Gives it a new id, for a home that has the job already.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Take in a download from another home, and print its id. Needs no cluster."""
    job = levelfleet.import_job(folder, trust_code=trust_code, new_id=new_id, **place._asdict())
    status = job.status()
    print_warnings(status.warnings)
    if status.untrusted:
        say(f"it names code, which will not run until you give `levelfleet trust {job.id}`")
    print_result(status.to_dict(), job.id, as_json)


def trust(place: Place, job_id: JobId, as_json: AsJson = False) -> None:
    """Let an imported job's code run. It can do all that you can. Needs no cluster."""
    job = levelfleet.trust_job(job_id, **place._asdict())
    print_result({"trusted": job.id}, f"the code of job {job.id} may run", as_json)
