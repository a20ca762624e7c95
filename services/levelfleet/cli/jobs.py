"""Commands about the jobs of a cluster."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated

from typer import Exit, Option

import levelfleet
from levelfleet.cli import output
from levelfleet.cli.options import AsJson, JobId, Offline, Overrides, Place, SpecPath, out_option
from levelfleet.cli.output import print_job, print_json, print_result, say, table, tell
from levelfleet.core.errors import BadInput, ClusterError
from levelfleet.store.home import Home

Wait = Annotated[bool, Option("--wait", help="Shows progress until the job ends.")]


def follow(job: "levelfleet.Job", timeout: float | None = None) -> "levelfleet.JobStatus":
    from levelfleet.cli.progress import live_progress

    with live_progress() as show:
        for status in job.watch(timeout):
            show(status)
    return status


def conclude(status: "levelfleet.JobStatus", as_json: bool) -> None:
    print_job(status, as_json)
    if status.state != "succeeded":
        say(f"job {status.id} {status.state}{f': {status.error}' if status.error else ''}")
        raise Exit(1)


def submit(
    place: Place,
    spec: SpecPath,
    overrides: Overrides = None,
    and_wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Queue a job, and print its id."""
    from levelfleet.client.uploads import load_for_cluster

    resolved = load_for_cluster(spec, overrides or (), lambda job_id: place.connect().job(job_id))
    job = place.connect().submit(resolved)
    if and_wait:
        say(f"job {job.id}")
        return conclude(follow(job), as_json)
    status = job.status()
    output.print_warnings(status.warnings)
    print_result(status.to_dict(), job.id, as_json)


def status(place: Place, job_id: JobId, as_json: AsJson = False, offline: Offline = False) -> None:
    """Show one job. Needs no cluster."""
    from levelfleet.client.offline import find_job

    address = None if offline else place.address
    try:  # a download that is called as its job is may be out of date
        job = find_job(job_id, place.home, address)
    except BadInput:
        job = levelfleet.open_job(job_id, place.home, address)
    print_job(job.status(), as_json)


def wait(
    place: Place,
    job_id: JobId,
    timeout: Annotated[float | None, Option(min=0, help="Gives up after so many seconds.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a job's progress until it ends. Ctrl-C leaves the job running."""
    try:
        conclude(follow(place.connect().job(job_id), timeout), as_json)
    except TimeoutError as error:
        raise ClusterError(str(error)) from None


def logs(
    place: Place,
    job_id: JobId,
    keep_on: Annotated[bool, Option("--follow", "-f", help="Goes on until the job ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print a job's log, with what its own code printed. Needs no cluster."""
    from levelfleet.client.elsewhere import log_gap
    from levelfleet.client.offline import stored_log

    if place.has_cluster:
        lines = place.connect().job(job_id).logs(keep_on)
    else:
        lines = stored_log(Home(place.home), job_id, keep_on)
        output.print_warnings(filter(None, [log_gap(Home(place.home))]))
    if as_json:
        return print_json([vars(line) for line in lines])
    for line in lines:
        time = datetime.fromtimestamp(line.time)
        tell(f"{time:%Y-%m-%d %H:%M:%S} {line.severity:7} {line.message}")


def cancel(place: Place, job_id: JobId, as_json: AsJson = False) -> None:
    """Stop a job at a checkpoint."""
    print_job(place.connect().job(job_id).cancel(), as_json)


def resume(
    place: Place,
    job_id: JobId,
    steps: Annotated[str | None, Option(metavar="N", help="A new budget, such as 50M.")] = None,
    overrides: Overrides = None,
    and_wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Go on with a cancelled or failed job, or extend a finished one."""
    from levelfleet.spec.reading import read_overrides

    job = place.connect().job(job_id)
    resumed = job.resume(steps, read_overrides(overrides or ()))
    if and_wait:
        conclude(follow(job), as_json)
    else:
        print_job(resumed, as_json)


def profile(place: Place, job_id: JobId, as_json: AsJson = False) -> None:
    """Show where a job's time goes, and whether its actors or its learner hold it up."""
    found = place.connect().job(job_id).profile()
    if as_json:
        return print_json(asdict(found))
    rows = [
        (phase.side, phase.name, f"{phase.share:.0%}", f"{phase.microseconds_per_step:,.1f}")
        for phase in found.phases
    ]
    tell(table([("SIDE", "PHASE", "SHARE", "MICROSECONDS A STEP"), *rows]))
    tell(f"\n{found.steps_per_second:,.0f} steps/s over the last {found.updates} updates")
    tell(f"bottleneck: {found.bottleneck}; to go faster, {found.advice}")


def download(
    place: Place,
    job_id: JobId,
    out: Annotated[
        str | None,
        out_option("A folder, or a .safetensors file for the policy alone. [default: ./ID]"),
    ] = None,
    level: Annotated[int | None, Option(help="Only this level of an experts job.")] = None,
    checkpoints: Annotated[
        bool, Option("--checkpoints", help="All that a resume or a fork needs, too.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Copy a job's policies, metrics and spec. The job may still be running."""
    from levelfleet.client.offline import stored_job

    job = place.connect().job(job_id) if place.has_cluster else stored_job(Home(place.home), job_id)
    paths = list(map(str, job.download(out, level=level, checkpoints=checkpoints)))
    print_result({"id": job.id, "files": paths}, "\n".join(paths), as_json)
