"""Commands about specs, and about the jobs of a running cluster."""

from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import levelfleet
from levelfleet.cli.options import (
    Address,
    AsJson,
    HomeDir,
    JobId,
    Overrides,
    SpecPath,
    complete_job_id,
)
from levelfleet.cli.output import (
    print_job,
    print_json,
    print_table,
    print_warnings,
    say,
    score,
    size,
)
from levelfleet.cli.stdout import tell
from levelfleet.core.errors import ClusterError, SpecError
from levelfleet.store.home import Home

if TYPE_CHECKING:
    from levelfleet import Client, Job, JobStatus

Offline = Annotated[bool, Option("--offline", help="Reads the home, with no cluster.")]
Wait = Annotated[bool, Option("--wait", help="Shows progress until the job ends.")]


def connect(home: str | None, address: str | None) -> "Client":

    return levelfleet.Client(address, home=home)


def follow(job: "Job", timeout: float | None = None) -> "JobStatus":
    from levelfleet.cli.progress import live_progress

    with live_progress() as show:
        for status in job.watch(timeout):
            show(status)
    return status


def conclude(status: "JobStatus", as_json: bool) -> None:
    print_job(status, as_json)
    if status.state != "succeeded":
        say(f"job {status.id} {status.state}{f': {status.error}' if status.error else ''}")
        raise Exit(1)


def validate(
    spec: SpecPath, overrides: Overrides = None, home: HomeDir = None, as_json: AsJson = False
) -> None:
    """Print the resolved spec, and the memory that it needs. Starts nothing."""
    import yaml

    from levelfleet.client.uploads import load_for_cluster
    from levelfleet.coordinator.scheduling.memory_needs import check_fits_here, describe_need
    from levelfleet.core.memory_limits import memory_limits

    resolved = load_for_cluster(spec, overrides or ())
    print_warnings(resolved.warnings())
    try:
        check_fits_here(resolved, memory_limits())
        if need := describe_need(resolved):
            say(need)
    except SpecError as error:  # it may be meant for another machine
        print_warnings([f"{error}; it would be refused here"])
    if as_json:
        print_json(resolved.to_dict())
    else:
        tell(yaml.safe_dump(resolved.to_dict(), sort_keys=False, allow_unicode=True).rstrip())


def submit(
    spec: SpecPath,
    overrides: Overrides = None,
    and_wait: Wait = False,
    home: HomeDir = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Queue a job, and print its id."""
    from levelfleet.client.uploads import load_for_cluster

    resolved = load_for_cluster(spec, overrides or ())
    job = connect(home, address).submit(resolved)
    if and_wait:
        say(f"job {job.id}")
        conclude(follow(job), as_json)
        return
    status = job.status()
    print_warnings(status.warnings)
    if as_json:
        print_json(status.to_dict())
    else:
        tell(job.id)


def jobs(
    home: HomeDir = None,
    address: Address = None,
    as_json: AsJson = False,
    offline: Offline = False,
) -> None:
    """List the jobs, and the space that each takes."""
    from levelfleet.client.offline import stored_jobs
    from levelfleet.jobs.status import DETAILS

    found = stored_jobs(Home(home)) if offline else connect(home, address).jobs()
    if as_json:
        print_json([{k: v for k, v in job.to_dict().items() if k not in DETAILS} for job in found])
        return
    header = ("ID", "STATE", "ENV", "STEPS", "RETURN", "SOLVED", "DISK", "NAME")
    rows = [
        (
            *(job.id, job.state, job.env or None, f"{job.steps:,}", score(job.mean_return)),
            *(
                f"{job.levels_solved}/{job.levels}" if job.levels else None,
                size(job.disk_bytes),
                job.name,
            ),
        )
        for job in found
    ]
    print_table([header, *rows])


def status(
    job_id: JobId,
    home: HomeDir = None,
    address: Address = None,
    as_json: AsJson = False,
    offline: Offline = False,
) -> None:
    """Show one job."""
    job = levelfleet.open_job(job_id, home) if offline else connect(home, address).job(job_id)
    print_job(job.status(), as_json)


def wait(
    job_id: JobId,
    timeout: Annotated[float | None, Option(min=0, help="Gives up after so many seconds.")] = None,
    home: HomeDir = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Show a job's progress until it ends. Ctrl-C leaves the job running."""
    try:
        conclude(follow(connect(home, address).job(job_id), timeout), as_json)
    except TimeoutError as error:
        raise ClusterError(str(error)) from None


def logs(
    job_id: JobId,
    keep_on: Annotated[bool, Option("--follow", "-f", help="Goes on until the job ends.")] = False,
    home: HomeDir = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Print a job's log."""
    lines = connect(home, address).job(job_id).logs(keep_on)
    if as_json:
        print_json([vars(line) for line in lines])
        return
    for line in lines:
        time = datetime.fromtimestamp(line.time)
        tell(f"{time:%Y-%m-%d %H:%M:%S} {line.severity:7} {line.message}")


def cancel(
    job_id: JobId, home: HomeDir = None, address: Address = None, as_json: AsJson = False
) -> None:
    """Stop a job at a checkpoint."""
    print_job(connect(home, address).job(job_id).cancel(), as_json)


def resume(
    job_id: JobId,
    steps: Annotated[str | None, Option(metavar="N", help="A new budget, such as 50M.")] = None,
    overrides: Overrides = None,
    and_wait: Wait = False,
    home: HomeDir = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Go on with a cancelled or failed job, or extend a finished one."""
    from levelfleet.spec.reading import read_overrides

    job = connect(home, address).job(job_id)
    resumed = job.resume(steps, read_overrides(overrides or ()))
    if and_wait:
        conclude(follow(job), as_json)
    else:
        print_job(resumed, as_json)


def profile(
    job_id: JobId, home: HomeDir = None, address: Address = None, as_json: AsJson = False
) -> None:
    """Show where a job's time goes, and whether its actors or its learner hold it up."""
    found = connect(home, address).job(job_id).profile()
    if as_json:
        print_json(asdict(found))
        return
    rows = [
        (phase.side, phase.name, f"{phase.share:.0%}", f"{phase.microseconds_per_step:,.1f}")
        for phase in found.phases
    ]
    print_table([("SIDE", "PHASE", "SHARE", "MICROSECONDS A STEP"), *rows])
    tell(f"\n{found.steps_per_second:,.0f} steps/s over the last {found.updates} updates")
    tell(f"bottleneck: {found.bottleneck}; to go faster, {found.advice}")


def download(
    job_id: JobId,
    out: Annotated[
        str | None,
        Option(
            "--out",
            "-o",
            metavar="PATH",
            help="A folder, or a .safetensors file for the policy alone. [default: ./ID]",
        ),
    ] = None,
    level: Annotated[int | None, Option(help="Only this level of an experts job.")] = None,
    checkpoints: Annotated[bool, Option("--checkpoints", help="Checkpoints too.")] = False,
    home: HomeDir = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Copy a job's policies, metrics and spec. The job may still be running."""
    from levelfleet.client.offline import stored_job

    is_served = address or Home(home).cluster()
    known = job_id.encode(errors="replace").decode()
    job = connect(home, address).job(job_id) if is_served else stored_job(Home(home), known)
    paths = job.download(out, level=level, checkpoints=checkpoints)
    if as_json:
        print_json({"id": job_id, "files": [str(path) for path in paths]})
    else:
        tell("\n".join(map(str, paths)))


def delete(
    job_ids: Annotated[list[str], Argument(metavar="ID...", autocompletion=complete_job_id)],
    home: HomeDir = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Remove jobs that have ended, and all their files, for good. It needs no cluster."""
    from levelfleet.client.offline import delete_stored_job

    client = connect(home, address) if address or Home(home).cluster() else None
    for job_id in (ids := list(dict.fromkeys(job_ids))):
        if client:
            client.job(job_id).delete()
        else:
            delete_stored_job(Home(home), job_id.encode(errors="replace").decode())
        say(f"deleted job {job_id}")
    if as_json:
        print_json({"deleted": ids})
