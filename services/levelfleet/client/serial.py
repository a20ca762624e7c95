"""Runs a job in this process, with the same learner and actor but no Ray, gRPC server or Redis."""

import os
from bdb import BdbQuit
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from levelfleet.client.uploads import folders_in, load_for_cluster, with_uploads
from levelfleet.cluster.gpu_check import gpu_warning
from levelfleet.code.output import Transcript
from levelfleet.code.running import describe, place_of, running
from levelfleet.code.snapshot import Snapshot
from levelfleet.coordinator.bulletin import Bulletin
from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.coordinator.scheduling.memory_needs import check_fits_here
from levelfleet.coordinator.views import Activity, describe_job
from levelfleet.core.errors import Interrupted, LevelfleetError, SpecError, TaskError, cause_of
from levelfleet.core.layout import CODE_NAME
from levelfleet.core.memory_limits import memory_limits
from levelfleet.core.records import Ending, Progress, TaskFiles
from levelfleet.core.settings import Settings
from levelfleet.jobs.attempt import Attempt
from levelfleet.jobs.status import JobStatus
from levelfleet.policies.devices import pick_device
from levelfleet.spec.base import JobSpec
from levelfleet.spec.job import SpecSource, amend
from levelfleet.spec.stages import Order
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.home import Home, PathLike
from levelfleet.store.inputs import store_upload
from levelfleet.store.jobs import StoredJob
from levelfleet.transport.status import job_status


def run_serial(
    spec: SpecSource,
    home: PathLike | None = None,
    on_progress: Callable[[JobStatus], None] = lambda status: None,
) -> JobStatus:
    """Trains to the end and returns the job. A bug's exception comes through, for a debugger."""
    with SerialRunner.open(Home(home).or_free_sibling(beside_cluster=True)) as runner:
        return runner.run(runner.submit(spec), on_progress)


class SerialRunner:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self.lifecycle = lifecycle
        lifecycle.admit = _admit
        self._snapshots: dict[str, Snapshot] = {}
        self._bulletin = Bulletin(lifecycle.store, Settings.from_environment())

    @classmethod
    @contextmanager
    def open(cls, home: Home) -> Iterator["SerialRunner"]:
        with home.owned(), ExitStack() as stack:
            lifecycle = Lifecycle(home.path, settings := Settings.from_environment())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)  # as in workers, so that the bits are the same
            stack.callback(lifecycle.store.close)
            lifecycle.recover()
            stack.callback(lifecycle.mirrors.close, settings.stop_timeout)
            yield cls(lifecycle)

    def submit(self, source: SpecSource) -> str:
        _admit(spec := self.prepare(source))
        return self.lifecycle.submit(spec)

    def prepare(self, source: SpecSource) -> JobSpec:
        upload = partial(store_upload, home := self.lifecycle.store.home)
        spec = load_for_cluster(source, (), folders_in(home))
        return with_uploads(spec, upload)

    def resume(self, job_id: str, changes: Mapping[str, Any]) -> None:
        spec = amend((job := self.lifecycle.job(job_id)).spec, changes)
        check_fits_here(spec, memory_limits())
        if not job.has_ended:
            self.lifecycle.check_can_resume(job, spec)
            if not changes:
                return
            self.lifecycle.cancel(job_id)  # only a job that has ended can change
        self.lifecycle.resume(job_id, spec)

    def status(self, job_id: str) -> JobStatus:
        return job_status(describe_job(self.lifecycle.job(job_id), {}, details=True))

    def run(
        self,
        job_id: str,
        on_progress: Callable[[JobStatus], None],
        should_stop: Callable[[], bool] = lambda: False,
    ) -> JobStatus:
        def check_stop() -> None:
            if should_stop():
                raise Interrupted

        def show(job: StoredJob, attempt: Attempt) -> None:
            now = {attempt.job.id: Activity([attempt])}
            self._bulletin.publish(lambda: now)
            on_progress(job_status(describe_job(job, now, details=False)))

        while not should_stop() and (task := self._next_task(job := self.lifecycle.job(job_id))):
            if not (attempt := self.lifecycle.start(task)):
                continue
            try:
                if not attempt.plan and attempt.training.resources.device == "auto":
                    attempt.job.warn(*self._idle_gpu)
                records = _Records(self.lifecycle, attempt, partial(show, job, attempt))
                with self._in_its_code(attempt, records) as snapshot:
                    ending = _order_here(attempt, snapshot).perform(records, check_stop)
            except Interrupted:
                ending = Ending("stopped")
            except (KeyboardInterrupt, BdbQuit):
                self.lifecycle.end(attempt, Ending("stopped", "interrupted"))
                self.lifecycle.cancel(job_id)
                raise
            except BaseException as error:
                if should_stop():  # Slurm and systemd signal the envs' processes too
                    ending = Ending("stopped", f"stopped by a signal: {cause_of(error)}")
                elif isinstance(error, LevelfleetError) or (
                    isinstance(error, OSError) and not place_of(error)
                ):
                    ending = Ending("hopeless", str(error))
                else:
                    cause = describe(error) if place_of(error) else cause_of(error)
                    self.lifecycle.end(attempt, Ending("hopeless", cause))
                    self.lifecycle.cancel(job_id)
                    raise
            self.lifecycle.end(attempt, ending)
        return self.status(job_id)

    def is_debugged(self, job_id: str) -> bool:
        """Whether a debugger may want the terminal."""
        jobs = [job := self.lifecycle.job(job_id), *job.children()]
        return any(snapshot.has_breakpoint for snapshot in map(self._snapshot_of, jobs) if snapshot)

    def _snapshot_of(self, job: StoredJob) -> Snapshot | None:
        if (code := job.spec.code) and code.hash not in self._snapshots:
            archive = (job.folder / CODE_NAME).read_bytes()
            self._snapshots[code.hash] = Snapshot.loads(archive, code.hash)
        return self._snapshots[code.hash] if code else None

    @contextmanager
    def _in_its_code(self, attempt: Attempt, records: "_Records") -> Iterator[Snapshot | None]:
        with ExitStack() as stack:
            if (snapshot := self._snapshot_of(attempt.job)) and not snapshot.has_breakpoint:
                stack.callback(records.log_output, is_last=True)
                stack.enter_context(records.transcript.listening())
            stack.enter_context(running(snapshot))
            yield snapshot

    @cached_property
    def _idle_gpu(self) -> list[str]:
        reason = None if torch.cuda.is_available() else gpu_warning()
        return [f"training on the CPU, as {reason}"] if reason else []

    def _next_task(self, job: StoredJob) -> Any:
        """Of this job or, if it has none ready, of its children or of a job that it waits for."""
        if job.has_ended:
            return None
        if ready := self.lifecycle.next_tasks(job.id):
            return ready[0]
        tasks = map(self._next_task, job.children() + job.awaited())
        return next(filter(None, tasks), None)


def _admit(spec: JobSpec) -> list[str]:
    check_fits_here(spec, memory_limits())
    try:
        for job in (spec, *spec.children.values()):
            if isinstance(job, TrainingSpec):
                _check_needs_no_ray(job)
                pick_device(job.resources.device)
                pick_device(job.resources.actor_device, "resources.actor_device")
    except TaskError as error:
        raise SpecError(str(error)) from None
    return []


def _check_needs_no_ray(spec: TrainingSpec) -> None:
    if any(stage.needs_ray for stage in spec.algorithm.stages.values()):
        raise TaskError(f"algorithm: {spec.algorithm.name} needs Ray, so it cannot run serially")


def _order_here(attempt: Attempt, snapshot: Snapshot | None) -> Order:
    if attempt.plan:
        return attempt.order
    _check_needs_no_ray(attempt.training)
    resources = attempt.training.resources
    threads = resources.threads or len(os.sched_getaffinity(0))
    if snapshot and snapshot.has_breakpoint:  # or each thread and process would open a debugger
        threads = 1
    return replace(attempt.order, device=resources.device, threads=threads)


@dataclass
class _Records:
    """What a worker would ask of the coordinator, done here."""

    lifecycle: Lifecycle
    attempt: Attempt
    show_progress: Callable[[], None]
    transcript: Transcript = field(default_factory=Transcript)

    def log_output(self, is_last: bool = False) -> None:
        for message in self.transcript.take(is_last):
            self.log(*message)

    def checkpoint_steps(self) -> Sequence[int]:
        return self.attempt.folder.checkpoint_steps()

    def read_checkpoint(self, steps: int) -> bytes:
        return self.attempt.folder.checkpoint(steps).read_bytes()

    def initial_policy(self) -> bytes | None:
        attempt = self.attempt
        return attempt.folder.initial_policy.read_bytes() if attempt.has_initial_policy else None

    def read_file(self, path: str) -> bytes:
        return (self.attempt.job.folder / path).read_bytes()

    def begin(self, steps: int, versions: dict[str, str]) -> None:
        self.lifecycle.begin(self.attempt, steps, versions)
        self.show_progress()

    def save(self, steps: int, files: TaskFiles) -> None:
        self.lifecycle.save(self.attempt, steps, files)

    def report(self, progress: Progress) -> None:
        self.lifecycle.report(self.attempt, progress)
        self.lifecycle.mirrors.tend()
        self.log_output()
        self.show_progress()

    def log(self, severity: str, message: str) -> None:
        self.attempt.log(severity, message)
