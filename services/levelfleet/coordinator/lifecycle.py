"""Every change of state that a job can go through. The scheduler and serial runs both use it."""

import logging
import secrets
import shutil
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from levelfleet.coordinator.deleting import leftovers, remove
from levelfleet.coordinator.delivery import INCOMING, Arrival
from levelfleet.coordinator.dependencies import plan_or_hold, review
from levelfleet.coordinator.forking import inherit
from levelfleet.coordinator.importing import adopt_all
from levelfleet.coordinator.mirrors import Mirrors
from levelfleet.coordinator.states import derived_state
from levelfleet.coordinator.timing import Stopwatches
from levelfleet.coordinator.views import keep_summaries, write_status
from levelfleet.core.errors import BadInput, UnknownJob, cause_of
from levelfleet.core.files import write_json
from levelfleet.core.formats.changes import changes_between
from levelfleet.core.layout import (
    CODE_NAME,
    DIFF_NAME,
    SPEC_NAME,
    STATUS_NAME,
    UNTRUSTED_NAME,
    VERSIONS_NAME,
)
from levelfleet.core.records import Ending, Progress, TaskFiles
from levelfleet.core.settings import Settings
from levelfleet.jobs.attempt import Attempt
from levelfleet.jobs.kind import kind_for
from levelfleet.spec.base import JobSpec
from levelfleet.spec.code import without_probes
from levelfleet.spec.job import with_job_ids
from levelfleet.spec.stages import Order
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import blame, blame_job
from levelfleet.store.folders import share
from levelfleet.store.history import History
from levelfleet.store.inputs import keep_code
from levelfleet.store.jobs import ENDED, Store, StoredJob
from levelfleet.store.origin import is_untrusted, require_trust

_MEASURED = ("greedy_return", "best_return", "robustness", "cpu_seconds")
_CLEARED = {"failures": 0, "not_before": 0, "error": None, "reason": None, "cap": None}
_log = logging.getLogger(__name__)


class Lifecycle:
    def __init__(self, home: Path, settings: Settings) -> None:
        self.store, self._settings = Store(home), settings
        self.job = self.store.job
        self.mirrors = Mirrors(home, self._warn_unless_deleted)
        self._stopwatches = Stopwatches()
        self.admit: Callable[[JobSpec], Sequence[str]] = lambda spec: ()
        """Refuses a job that another adds, if it cannot run here. Whoever runs tasks sets it."""

    def _warn_unless_deleted(self, job_id: str, warning: str) -> None:
        with suppress(UnknownJob):
            self.job(job_id).warn(warning)

    def submit(self, spec: JobSpec, request_id: str = "", warnings: Sequence[str] = ()) -> str:
        job_id, ids = _new_id(), {key: _new_id() for key in spec.children}
        try:
            with self.store.transaction():
                jobs = [self._add(job_id, spec, None, warnings)]
                jobs[0].remember_request(request_id)
                for key, child in spec.children.items():
                    with blame_job(key):
                        jobs.append(self._add(ids[key], with_job_ids(child, ids), job_id, ()))
                self._keep_code(jobs, [spec, *spec.children.values()])
                self._settle(*jobs[1:], jobs[0])
        except BaseException:
            for made in (job_id, *ids.values()):
                shutil.rmtree(self.store.jobs_folder / made, ignore_errors=True)
            raise
        return job_id

    def add_job(self, parent: StoredJob, spec: JobSpec) -> str:
        """One that a running job starts, and that runs that job's code."""
        job_id = _new_id()
        try:
            job = self._add(job_id, spec, parent.id, self.admit(spec))
            for name in (CODE_NAME, DIFF_NAME):
                if (parent.folder / name).exists():
                    share(parent.folder / name, job.folder / name)
        except BaseException:
            shutil.rmtree(self.store.jobs_folder / job_id, ignore_errors=True)
            raise
        return job_id

    def fork(
        self,
        parent_id: str,
        steps: int | None,
        spec: JobSpec,
        request_id: str = "",
        warnings: Sequence[str] = (),
    ) -> str:
        """Queues a job that goes on from the parent's checkpoint of `steps`, or from its newest."""
        parent, job_id = self.job(parent_id), _new_id()
        try:
            with self.store.transaction():
                (job := self.store.add_job(job_id, spec, None)).remember_request(request_id)
                self._accept(job, spec, "forked", warnings)
                inherit(job, parent, steps)
                self._settle(job)
        except BaseException:
            shutil.rmtree(self.store.jobs_folder / job_id, ignore_errors=True)
            raise
        return job_id

    def take_in(
        self, arrivals: list[Arrival], is_trusted: bool, has_new_ids: bool, request_id: str = ""
    ) -> str:
        """Adds imported jobs, all or none. They have ended, so nothing runs until a resume."""
        ids = {a.status.id: _new_id() if has_new_ids else a.status.id for a in arrivals}
        with ExitStack() as undo:
            with self.store.transaction():
                jobs = adopt_all(self.store, arrivals, ids, is_trusted, undo)
                jobs[0].remember_request(request_id)
            undo.pop_all()
        for job in jobs:
            _write_outcome(job)
        keep_summaries(self.store)
        return jobs[0].id

    def trust(self, job_id: str) -> None:
        for job in filter(is_untrusted, (*self.job(job_id).descendants(), self.job(job_id))):
            job.log("info", "its code is trusted from now on")
            (job.folder / UNTRUSTED_NAME).unlink()
            _write_outcome(job)

    def _add(
        self, job_id: str, spec: JobSpec, parent: str | None, warnings: Sequence[str]
    ) -> StoredJob:
        job = self.store.add_job(job_id, spec, parent)
        self._accept(job, spec, "submitted", warnings)
        write_json(job.folder / SPEC_NAME, spec.to_dict())
        plan_or_hold(job, spec)
        return job

    def _keep_code(self, jobs: Sequence[StoredJob], specs: Sequence[JobSpec]) -> None:
        runs = [(spec.code, job) for spec, job in zip(specs, jobs, strict=True) if spec.code]
        for upload, code in {code.upload: code for code, _ in runs}.items():
            with blame("code"):
                keep_code(self.store.home, code, [j.folder for c, j in runs if c.upload == upload])
        for code, job in runs:
            based = f", based on commit {code.commit[:12]}" if code.commit else ""
            job.log("info", f"its code is the snapshot {code.hash[:12]}{based}")

    def _accept(self, job: StoredJob, spec: JobSpec, verb: str, warnings: Sequence[str]) -> None:
        each = {"levels": " a level", "trials": " a trial"}.get(spec.progress_unit, "")
        budget = f" with a budget of {spec.budget:,} steps{each}" if spec.budget else ""
        job.log("info", verb + budget)
        job.warn(*spec.warnings(), *warnings, *spec.check_sources(self.store.source_spec))

    def resume(
        self, job_id: str, spec: JobSpec, request_id: str = "", warnings: Sequence[str] = ()
    ) -> None:
        """Queues what is left of a job that has ended, under an amended spec."""
        stopped = _stopped_children(job := self.job(job_id))
        if not (job.has_ended or (stopped and not job.tasks.count())):
            raise BadInput(f"job {job_id} is {job['state']}; only one that has ended can resume")
        left = self.check_can_resume(job, spec)
        if not (left[job_id] or stopped):
            raise BadInput(f"job {job_id} has nothing left to do{_how_to_go_further(job.spec)}")
        with self.store.transaction():
            job.remember_request(request_id)
            self._reopen(job, spec, left, warnings)

    def check_can_resume(self, job: StoredJob, spec: JobSpec) -> dict[str, list[Any]]:
        """Refuses if any task would have to start over. Returns the tasks left, by job."""
        require_trust(job)
        left = {each.id: kind_for(each).tasks_left(each.spec) for each in job.descendants()}
        return left | {job.id: kind_for(job).tasks_left(spec)}

    def _reopen(
        self,
        job: StoredJob,
        spec: JobSpec,
        left: Mapping[str, list[Any]],
        warnings: Sequence[str] = (),
    ) -> None:
        steps = sum(task["checkpoint_steps"] for task in job.tasks.where())
        before, after = (without_probes(each.to_dict()) for each in (job.spec, spec))
        changes = list(changes_between(before, after, steps))
        job.tasks.set_all("succeeded")
        for task in left[job.id]:
            job.tasks.update(task["id"], state="queued", **_CLEARED)
        job.update(cancelling=False)
        job.replace_spec(spec)
        self._accept(job, spec, "resumed", warnings)
        for change in changes:
            job.log("info", f"changed {change}")
        kind_for(job).resume(left[job.id])
        History(job.folder).add(changes)
        write_json(job.folder / SPEC_NAME, spec.to_dict())
        for child in _stopped_children(job):
            self._reopen(child, child.spec, left)
        if job["held"]:
            review(job)
        self._settle(job)

    def cancel(self, job_id: str) -> None:
        """The job ends once its running attempts have."""
        if (job := self.job(job_id)).has_ended:
            return
        with self.store.transaction():
            job.update(cancelling=True)
            for child in reversed(job.children()):
                self.cancel(child.id)
            job.tasks.set_all("cancelled", among="queued")
            self._settle(job)

    def recover(self) -> None:
        """Queues again the tasks that were running when the last owner of this home died."""
        shutil.rmtree(self.store.home / INCOMING, ignore_errors=True)
        remove(self.store.home, leftovers(self.store))
        for task in self.store.running_tasks():
            job = self.job(task["job_id"])
            reason = "the coordinator was restarted; going on from the last checkpoint"
            with self.store.transaction():
                job.tasks.update(task["id"], state="cancelled" if job["cancelling"] else "queued")
                job.log("warning", reason, task["level"])
                self._settle(job)
        for job in self.store.held_jobs():  # a migration may have one planned again
            if not job.awaited():
                with self.store.transaction():
                    review(job)
                    self._settle(job)
        with suppress(sqlite3.OperationalError):  # a full disk only slows lists
            keep_summaries(self.store)

    def next_tasks(self, job_id: str) -> list[Any]:
        """The next ready task of each stage. Those that have had the fewest slices come first."""
        job = self.job(job_id)
        try:
            stages = job.spec.stages
        except Exception as error:  # as when its plug-in is gone, which must stop no other job
            with self.store.transaction():
                job.tasks.set_all("failed", f"cannot load it: {cause_of(error)}", among="queued")
                self._settle(job)
            return []
        tasks = filter(None, map(job.tasks.next_ready, stages))
        return sorted(tasks, key=lambda task: (task["slices"], task["id"]))

    def start(self, task: Any) -> Attempt | None:
        """None if its kind could not prepare it, which fails that task and no other."""
        spec = (job := self.job(task["job_id"])).spec
        order = Order(
            spec.stages[task["stage"]].work,
            task["plan"] or "",
            code=spec.code.hash if spec.code else "",
            level=task["level"],
            attempt=task["attempt"] + 1,
            slice_seconds=self._settings.first_slice * 2 ** min(task["slices"], 20),
        )
        attempt = Attempt(job, spec, task["id"], task["stage"], order, task["slices"])
        try:
            kind_for(job).prepare(attempt)
        except Exception as error:
            self.end(attempt, Ending("hopeless", cause_of(error)))
            return None
        with self.store.transaction():
            job.tasks.update(attempt.task_id, state="running", attempt=attempt.number)
            self._stopwatches.read(attempt, is_running=True)
            self._settle(job)
        if isinstance(spec, TrainingSpec) and spec.wandb and spec.is_settled:
            self.mirrors.start(job.id)
        return attempt

    def begin(self, attempt: Attempt, steps: int, versions: Mapping[str, str]) -> None:
        kind_for(attempt.job).begin(attempt, steps)
        attempt.steps = steps
        if versions:
            write_json(attempt.job.folder / VERSIONS_NAME, dict(sorted(versions.items())))

    def report(self, attempt: Attempt, progress: Progress) -> None:
        if progress.steps <= attempt.steps:
            return  # a repeated call
        attempt.folder.append_metrics(progress.rows)
        attempt.steps, attempt.steps_per_second = progress.steps, progress.steps_per_second
        attempt.newest = progress.rows[-1] if progress.rows else {}
        with self.store.transaction():
            attempt.job.tasks.record_progress(attempt.task_id, progress)
            self._stopwatches.read(attempt, is_running=True)

    def save(self, attempt: Attempt, steps: int, files: TaskFiles) -> None:
        kind_for(attempt.job).save(attempt, steps, files)

    def count_failure(self, attempt: Attempt) -> int:
        """Returns how many the task has had in a row."""
        failures = attempt.job.tasks.first(id=attempt.task_id)["failures"] + 1
        attempt.job.tasks.update(attempt.task_id, failures=failures)
        return failures

    def end(self, attempt: Attempt, ending: Ending) -> None:
        """An ending that cannot be recorded fails the task, which would otherwise run for ever."""
        try:
            self._end(attempt, ending)
        except Exception as error:
            _log.info("%s: cannot record an ending", attempt.job.id, exc_info=True)
            cause = cause_of(error)
            cause = cause if isinstance(error, BadInput) else f"cannot store its results: {cause}"
            return self._end(attempt, Ending("hopeless", cause))
        if ending.outcome == "finished":
            with suppress(Exception):  # the files only take up room
                kind_for(attempt.job).tidy(attempt, ending)
                keep_summaries(self.store, attempt.job.id)

    def _end(self, attempt: Attempt, ending: Ending) -> None:
        job, outcome, error = attempt.job, ending.outcome, ending.error
        queued = "cancelled" if job["cancelling"] else "queued"
        measured = {name: v for name in _MEASURED if (v := getattr(ending, name)) is not None}
        update = partial(job.tasks.update, attempt.task_id, **measured)
        with self.store.transaction():
            self._stopwatches.read(attempt, is_running=False)
            failures = self.count_failure(attempt) if outcome == "failed" else 0
            if outcome == "finished":
                kind_for(job).steer(attempt, self)
                update(state="succeeded", reason=ending.reason or None, cap=ending.cap or None)
                attempt.log("info", kind_for(job).conclude(attempt, ending))
            elif outcome in ("paused", "advanced"):
                update(state=queued)
                attempt.log("info", kind_for(job).conclude(attempt, ending))
            elif outcome == "stopped":
                update(state=queued)
                saved = f"saved a checkpoint and stopped after {attempt.steps:,} steps"
                message = error or ("stopped" if attempt.plan else saved)
                attempt.log("warning" if error else "info", message)
            elif 0 < failures < self._settings.max_failures:
                update(state=queued, not_before=time.time() + self._settings.retry_delay * failures)
                attempt.log("warning", f"{error}; trying again")
            else:
                error += f" ({failures} failures in a row)" if failures else ""
                update(state="failed", error=error)
                attempt.log("error", error)
            self._settle(job)

    def _settle(self, *jobs: StoredJob) -> None:
        """Derives each job's state from its tasks or children, and passes on any change."""
        for job in jobs:
            (state, error), before = derived_state(job), job["state"]
            if state == before:
                continue
            job.update(
                state=state,
                error=error,
                started_at=job["started_at"] or (time.time() if state == "running" else None),
                finished_at=time.time() if state in ENDED else None,
            )
            if before in ENDED:
                (job.folder / STATUS_NAME).unlink(missing_ok=True)
            if state in ENDED:
                job.log("info", f"job {state}")
                _write_outcome(job)
                keep_summaries(self.store, job.id)
                self.mirrors.finish(job.id)
                for held in job.dependants():
                    if not held.has_ended:  # an earlier one may have ended it
                        review(held)
                        self._settle(held)
            if parent := job["pipeline_id"]:
                if state in ENDED:
                    kind_for(self.job(parent)).notice_child()
                self._settle(self.job(parent))


def _write_outcome(job: StoredJob) -> None:
    """So that its folder can be read without the store."""
    try:
        write_status(job)
        kind_for(job).write_outcome()
    except Exception as error:  # a full disk or a damaged file must not keep the job from ending
        _log.warning("%s: cannot write its outcome: %r", job.id, error)


def _stopped_children(job: StoredJob) -> list[StoredJob]:
    return [child for child in job.children() if child["state"] in ("failed", "cancelled")]


def _new_id() -> str:
    return f"j{secrets.token_hex(5)}"


def _how_to_go_further(spec: JobSpec) -> str:
    return f"; to go further, raise what stopped it: {spec.caps}" if spec.caps else ""
