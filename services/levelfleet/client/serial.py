"""Runs a job in this process, with the same learner and actor but no Ray, gRPC server or Redis."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch

from levelfleet.client.results import JobStatus, job_status
from levelfleet.client.serial_feed import SerialFeed
from levelfleet.cluster.home import Home, PathLike
from levelfleet.coordinator.ledger import ENDED, Attempt, Ledger
from levelfleet.coordinator.views import Activity, describe_job
from levelfleet.errors import Interrupted, SpecError, TaskError
from levelfleet.experts.solver import Solver
from levelfleet.learner.learner import Learner
from levelfleet.learner.trainer import Trainer
from levelfleet.networks.devices import pick_device
from levelfleet.reports import Ending, Progress, Records, TaskFiles
from levelfleet.settings import Settings
from levelfleet.solution import Solution
from levelfleet.spec import SpecSource, load_spec
from levelfleet.task import Task


def run_serial(
    spec: SpecSource,
    home: PathLike | None = None,
    on_progress: Callable[[JobStatus], None] = lambda status: None,
) -> JobStatus:
    """Trains to the end and returns the job. A bug's exception comes through, for a debugger."""
    with SerialRunner.open(Home(home).or_free_sibling()) as runner:
        return runner.run(runner.submit(spec), on_progress)


class SerialRunner:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    @classmethod
    @contextmanager
    def open(cls, home: Home) -> Iterator["SerialRunner"]:
        threads = torch.get_num_threads()
        with home.owned():
            ledger = Ledger(home.path, Settings.from_environment())
            torch.set_num_threads(1)  # as in workers, so that the bits are the same
            try:
                with closing(ledger.store):
                    ledger.recover()
                    yield cls(ledger)
            finally:
                torch.set_num_threads(threads)

    def submit(self, source: SpecSource) -> str:
        spec = load_spec(source)
        try:
            pick_device(spec.resources.device)
            pick_device(spec.resources.actor_device, "resources.actor_device")
        except TaskError as error:
            raise SpecError(str(error)) from None
        return self.ledger.submit(spec)

    def resume(self, job_id: str, changes: Mapping[str, Any]) -> None:
        if self.ledger.job(job_id)["state"] in ENDED or changes:
            spec = self.ledger.spec(job_id).amended(changes)
            self.ledger.cancel(job_id)  # only a job that has ended can change
            self.ledger.resume(job_id, spec)

    def status(self, job_id: str) -> JobStatus:
        return job_status(describe_job(self.ledger, job_id, Activity(), experts=True))

    def run(
        self,
        job_id: str,
        on_progress: Callable[[JobStatus], None],
        should_stop: Callable[[], bool] = lambda: False,
    ) -> JobStatus:
        def check_stop() -> None:
            if should_stop():
                raise Interrupted

        while not should_stop() and (ready := self.ledger.next_tasks(job_id)):
            attempt = self.ledger.start(ready[0])
            try:
                ending = _perform(attempt, _Records(self.ledger, attempt, on_progress), check_stop)
            except (TaskError, OSError) as error:
                ending = Ending("hopeless", str(error))
            except BaseException as error:
                self.ledger.end(attempt, Ending("hopeless", f"{type(error).__name__}: {error}"))
                self.ledger.cancel(job_id)
                raise
            self.ledger.end(attempt, ending)
        return self.status(job_id)


def _perform(attempt: Attempt, records: Records, check_stop: Callable[[], None]) -> Ending:
    solution = Solution.loads(attempt.solution) if attempt.solution else None
    task, resources = (
        Task(attempt.spec, attempt.level, attempt.number, solution),
        attempt.spec.resources,
    )
    if attempt.stage != "train":
        return Solver(
            task, records, check_stop, device=resources.device, slice_seconds=attempt.slice_seconds
        ).run()
    threads = resources.threads or len(os.sched_getaffinity(0))
    warn = partial(records.log, "warning")
    trainer = Trainer(task, check_stop, warn, device=resources.device, threads=threads)
    return Learner(task, trainer, SerialFeed(task, check_stop), records, check_stop).run()


class _Records:
    def __init__(
        self, ledger: Ledger, attempt: Attempt, on_progress: Callable[[JobStatus], None]
    ) -> None:
        self._ledger, self._attempt, self._on_progress = ledger, attempt, on_progress

    def checkpoint_steps(self) -> Sequence[int]:
        return self._attempt.folder.checkpoint_steps()

    def read_checkpoint(self, steps: int) -> bytes:
        return self._attempt.folder.checkpoint(steps).read_bytes()

    def initial_policy(self) -> bytes | None:
        attempt = self._attempt
        return attempt.folder.initial_policy.read_bytes() if attempt.has_initial_policy else None

    def begin(self, steps: int, versions: dict[str, str]) -> None:
        self._ledger.begin(self._attempt, steps, versions)
        self._show()

    def save(self, steps: int, files: TaskFiles) -> None:
        self._ledger.save(self._attempt, steps, files)

    def report(self, progress: Progress) -> None:
        self._ledger.report(self._attempt, progress)
        self._show()

    def log(self, severity: str, message: str) -> None:
        self._ledger.log(self._attempt.job_id, severity, message, self._attempt.level)

    def _show(self) -> None:
        job = describe_job(self._ledger, self._attempt.job_id, Activity([self._attempt]), False)
        self._on_progress(job_status(job))
