"""`levelfleet run`: one job, on a cluster that exists only for it."""

import json
import re
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import levelfleet
from levelfleet.cli.jobs import conclude, follow
from levelfleet.cli.options import AsJson, Cpus, Gpus, HomeDir, Overrides, RedisUrl
from levelfleet.cli.output import print_job, print_warnings, say, table
from levelfleet.core.errors import BadInput, LevelfleetError
from levelfleet.core.files import write_atomically
from levelfleet.core.layout import SPEC_NAME, SUBMITTED_NAME
from levelfleet.store.home import Home

if TYPE_CHECKING:
    from levelfleet import Client, Job, JobSpec, JobStatus

_OPEN = ("queued", "running")


class _Signals:
    """Ctrl-C cancels the job. SIGTERM and SIGHUP leave it queued for the next run of its spec."""

    def __init__(self, interrupt: bool) -> None:
        self.received: int | None = None
        self._interrupt = interrupt
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:  # later ones must not cut the checkpoint or the clean-up short
            self.received = number
            if self._interrupt:
                raise KeyboardInterrupt


def run(
    spec: Annotated[str | None, Argument(metavar="SPEC", help="A YAML or JSON job spec.")] = None,
    overrides: Overrides = None,
    resume: Annotated[
        str | None, Option(metavar="ID", help="Goes on with this job, in place of a spec.")
    ] = None,
    id_file: Annotated[
        Path | None,
        Option(help="Gets the job's id. If it holds one already, that job goes on, and not SPEC."),
    ] = None,
    serial: Annotated[
        bool, Option("--serial", help="Runs in this process, without Ray, gRPC or Redis.")
    ] = False,
    cpus: Cpus = None,
    gpus: Gpus = None,
    redis_url: RedisUrl = None,
    home: HomeDir = None,
    as_json: AsJson = False,
) -> None:
    """Start a private local cluster, run one job with live progress, and stop."""
    from levelfleet.client.stored import stored_id
    from levelfleet.client.uploads import folders_in, load_for_cluster
    from levelfleet.cluster.gpu_check import claim_gpus
    from levelfleet.coordinator.scheduling.memory_needs import check_fits_here
    from levelfleet.core.gpus import confine_to
    from levelfleet.core.memory_limits import memory_limits
    from levelfleet.spec.reading import read_overrides

    if (spec is None) == (resume is None):
        raise BadInput("give either a spec or --resume ID")
    if id_file and spec and id_file.exists():
        spec, overrides, resume = None, None, id_file.read_text().strip()
        say(f"going on with the job in {id_file}")

    def announce(job_id: str) -> None:
        say(f"job {job_id}")
        if id_file:
            write_atomically(id_file, f"{job_id}\n".encode())

    work = (
        load_for_cluster(spec, overrides or (), folders_in(Home(home).path))
        if spec
        else stored_id(Home(home), str(resume))
    )
    if not isinstance(work, str):
        check_fits_here(work, memory_limits())  # before a cluster is started for it
    changes = read_overrides(overrides or ())
    folder = Home(home) if resume else Home(home).or_free_sibling(beside_cluster=serial)
    signals = _Signals(interrupt=not serial)
    if serial:
        if folder.path != Home(home).path:
            say(f"the home is in use, so this job is kept in --home {folder.path}")
        if gpus is not None:
            confine_to(0 if claim_gpus(gpus) else None)  # before torch is imported
        status = _run_serially(folder, work, changes, signals, announce)
    else:
        say(f"starting a cluster in {folder.path}")
        with warnings.catch_warnings(record=True) as notes:
            client = levelfleet.Client.local(folder.path, cpus=cpus, gpus=gpus, redis_url=redis_url)
        print_warnings(str(note.message) for note in notes)
        status = _run_on_cluster(client, work, changes, signals, announce)
    try:
        if signals.received and status.state != "succeeded":
            print_job(status, as_json)
            if as_json or status.state != "cancelled":  # or else that has said it
                say(f"to go on: {folder.command('run', '--resume', status.id)}")
            raise Exit(128 + signals.received)
        conclude(status, as_json)
    finally:
        ways = [
            (f"  {folder.command('status', status.id)}", "# prints them"),
            (f"  {folder.command('report', status.id)}", "# writes a page with the curves"),
            (f"  {folder.command('up')}", "# serves the live page"),
        ]
        say(f"to see the results again:\n{table(ways)}")


def _run_on_cluster(
    client: "Client",
    work: "JobSpec | str",
    changes: dict[str, Any],
    signals: _Signals,
    announce: Callable[[str], None],
) -> "JobStatus":
    from levelfleet.jobs.files import spec_of
    from levelfleet.spec.job import amend

    with client:
        say(f"live page: {client.page}")
        say(f"Ray dashboard: {client.dashboard_link} (token: {Home(client.home).command('token')})")
        if isinstance(work, str):
            if (job := client.job(work)).status().done or changes:
                amend(spec_of(job), changes)  # a refusal must not leave it cancelled
                job.cancel()  # only a job that has ended can change
                job.resume(changes=changes)
        else:
            work = client.prepare(work)
            job_id = _unfinished(work, [job.folder for job in client.jobs(state=_OPEN)])
            job = client.job(job_id) if job_id else client.submit(work)
        announce(job.id)
        ours = {job.id, *(child.id for child in job.status().jobs)}
        print_warnings(
            f"job {other.id} ({other.name}) was left unfinished in this home, and goes on too; "
            f"`levelfleet cancel {other.id}` stops it"
            for other in client.jobs(state=_OPEN)
            if ours.isdisjoint((other.id, other.pipeline))
        )
        try:
            with _showing_output(job):
                return follow(job)
        except KeyboardInterrupt:
            say("saving a checkpoint")
            if signals.received == signal.SIGINT:
                return job.cancel()
    return levelfleet.open_job(job.id, client.home).status()


@contextmanager
def _showing_output(job: "Job") -> Iterator[None]:
    """What the job's own code prints, as a script's would."""
    from levelfleet.jobs.files import spec_of

    def show() -> None:
        with suppress(LevelfleetError, ValueError):  # the cluster may go first
            for line in job.logs(follow=True):
                if line.time > began and re.search(r"\b(actor|learner)-[\w-]+: ", line.message):
                    say(line.message)

    spec, began = spec_of(job), time.time() - 1
    thread = threading.Thread(target=show, daemon=True)
    if has_code := any(each.code for each in (spec, *spec.children.values())):
        thread.start()
    yield
    if has_code:
        thread.join(2)


def _run_serially(
    home: Home,
    work: "JobSpec | str",
    changes: dict[str, Any],
    signals: _Signals,
    announce: Callable[[str], None],
) -> "JobStatus":
    from bdb import BdbQuit

    from levelfleet.cli.progress import live_progress
    from levelfleet.client.serial import SerialRunner
    from levelfleet.coordinator.views import describe_jobs
    from levelfleet.store.jobs import ENDED

    with SerialRunner.open(home) as runner:
        if isinstance(work, str):
            runner.resume(job_id := work, changes)
        else:
            stored = describe_jobs(runner.lifecycle.store, {})
            folders = [job.folder for job in stored if job.state not in ENDED]
            job_id = _unfinished(runner.prepare(work), folders) or runner.submit(work)
        announce(job_id)
        with live_progress(has_bar=not runner.is_debugged(job_id)) as show, suppress(BdbQuit):
            show(runner.run(job_id, show, should_stop=lambda: signals.received is not None))
        if signals.received == signal.SIGINT:
            runner.lifecycle.cancel(job_id)
        return runner.status(job_id)


def _unfinished(spec: "JobSpec", job_folders: list[str]) -> str | None:
    """The job that an earlier run of this spec left unfinished, as when Slurm requeues a run."""
    from levelfleet.spec.job import stored_spec

    for folder in map(Path, job_folders):
        path = folder / (SUBMITTED_NAME if (folder / SUBMITTED_NAME).exists() else SPEC_NAME)
        stored = stored_spec(json.loads(path.read_text()))
        if _apart_from_git(stored) == _apart_from_git(spec):
            say("an earlier run left this spec unfinished; going on with it")
            return folder.name
    return None


def _apart_from_git(spec: "JobSpec") -> dict[str, Any]:
    """A commit changes no code."""
    fields = spec.to_dict()
    for job in (fields, *fields.get("jobs", {}).values()):
        job["code"] = job.get("code", {}).get("hash")
    return fields
