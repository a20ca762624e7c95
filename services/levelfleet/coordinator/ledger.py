"""Every change of state that a job can go through. The scheduler and serial runs both use it."""

import json
import logging
import secrets
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from levelfleet.coordinator.folders import TaskFolder
from levelfleet.coordinator.inheritance import has_more_to_do, inherit, next_stage
from levelfleet.coordinator.store import Store
from levelfleet.errors import BadInput
from levelfleet.files import write_json
from levelfleet.reports import Ending, Progress, TaskFiles
from levelfleet.settings import Settings
from levelfleet.spec import JobSpec, load_spec

ENDED = ("succeeded", "failed", "cancelled")

_log = logging.getLogger(__name__)


class UnknownJob(BadInput):
    pass


@dataclass
class Attempt:
    """One run of a task, and what it last reported."""

    job_id: str
    task_id: int
    number: int
    level: int | None
    spec: JobSpec
    folder: TaskFolder
    stage: str
    slices: int
    """How many it has had already."""
    first_slice: float
    steps: int = 0
    steps_per_second: float = 0.0
    policy_lag: float | None = None

    @property
    def slice_seconds(self) -> float:
        return self.first_slice * 2 ** min(self.slices, 20)

    @cached_property
    def solution(self) -> bytes:
        """That of a level which is being robustified."""
        # A lost file goes as an empty document, which the workers refuse by name.
        return (self.folder.solution() or b"{}") if self._robustifies else b""

    @property
    def has_initial_policy(self) -> bool:
        return self._robustifies or self.spec.init_from is not None

    @property
    def _robustifies(self) -> bool:
        return self.stage == "train" != self.spec.algorithm.stages[0]


@lru_cache(maxsize=256)
def _stored_spec(text: str) -> JobSpec:
    return load_spec(json.loads(text))


class Ledger:
    def __init__(self, home: Path, settings: Settings) -> None:
        self.store = Store(home / "jobs.sqlite")
        self.jobs_folder = home / "jobs"
        self._settings = settings

    def job(self, job_id: str) -> Any:
        if row := self.store.one("SELECT * FROM jobs WHERE id = ?", job_id):
            return row
        raise UnknownJob(f"there is no job {job_id[:60]!r}; `levelfleet jobs` lists them")

    def spec(self, job_id: str) -> JobSpec:
        return _stored_spec(self.job(job_id)["spec"])

    def folder(self, job_id: str, level: int | None) -> TaskFolder:
        return TaskFolder(self.jobs_folder / job_id, level)

    def open_jobs(self) -> list[Any]:
        """Jobs that have not ended, in the order in which they were submitted."""
        sql = """SELECT id, priority, needs_gpu FROM jobs WHERE state IN ('queued', 'running')
                 ORDER BY rowid"""
        return self.store.run(sql).fetchall()

    def next_tasks(self, job_id: str) -> list[Any]:
        """The next ready task of each stage. Those that have had the fewest slices come first."""
        sql = """SELECT * FROM tasks
                 WHERE job_id = ? AND state = 'queued' AND stage = ? AND not_before <= ?
                 ORDER BY slices, id LIMIT 1"""
        stages = self.spec(job_id).algorithm.stages
        tasks = filter(None, (self.store.one(sql, job_id, stage, time.time()) for stage in stages))
        return sorted(tasks, key=lambda task: (task["slices"], task["id"]))

    def job_of_request(self, request_id: str) -> str | None:
        row = self.store.one("SELECT job_id FROM requests WHERE id = ?", request_id)
        return row["job_id"] if row else None

    def log(self, job_id: str, severity: str, message: str, level: int | None = None) -> None:
        message = message if level is None else f"level {level}: {message}"
        _log.info("%s: %s", job_id, message)
        self.store.insert(
            "logs", job_id=job_id, time=time.time(), severity=severity, message=message
        )

    def submit(self, spec: JobSpec, request_id: str = "", warnings: Sequence[str] = ()) -> str:
        job_id = f"j{secrets.token_hex(5)}"
        try:
            self._add(job_id, spec, request_id, warnings)
        except BaseException:
            shutil.rmtree(self.jobs_folder / job_id, ignore_errors=True)
            raise
        return job_id

    def _add(self, job_id: str, spec: JobSpec, request_id: str, warnings: Sequence[str]) -> None:
        with self.store.transaction():
            self.store.insert(
                "jobs",
                id=job_id,
                kind=spec.kind,
                env=spec.env.id,
                submitted_at=time.time(),
                **_spec_columns(spec, warnings),
            )
            for level in spec.env.levels if spec.kind == "experts" else [None]:
                self.store.insert(
                    "tasks", job_id=job_id, level=level, stage=spec.algorithm.stages[0]
                )
            self._accept(job_id, spec, request_id, "submitted")
            inherit(self, job_id, spec)
            self._settle(job_id)

    def resume(
        self, job_id: str, spec: JobSpec, request_id: str = "", warnings: Sequence[str] = ()
    ) -> None:
        """Queues what is left of a job that has ended, under an amended spec."""
        job = self.job(job_id)
        if job["state"] not in ENDED:
            raise BadInput(f"job {job_id} is {job['state']}; only one that has ended can resume")
        with self.store.transaction():
            before = self.spec(job_id)
            tasks = self.store.run("SELECT * FROM tasks WHERE job_id = ?", job_id).fetchall()
            if not (left := [task for task in tasks if has_more_to_do(task, before, spec)]):
                raise BadInput(
                    f"job {job_id} has nothing left to do; to go further, raise what stopped it: "
                    f"steps ({job['task_budget']:,}) or time_limit ({before.time_limit or 'none'})"
                )
            self.store.run("UPDATE tasks SET state = 'succeeded' WHERE job_id = ?", job_id)
            for task in left:
                self.queue_again(job_id, task, spec, task["id"])
            columns = _spec_columns(spec, warnings)
            self.store.update("jobs", job_id, cancelling=False, **columns)
            self._accept(job_id, spec, request_id, "resumed")
            self._settle(job_id)

    def queue_again(self, job_id: str, task: Any, spec: JobSpec, task_id: int) -> None:
        """Queues the task with this id, to go on from where the row `task` had got to."""
        cleared: dict[str, Any] = {"failures": 0, "not_before": 0, "error": None, "reason": None}
        if not task["solved"]:
            cleared["greedy_return"] = None
        self.store.update("tasks", task_id, state="queued", stage=next_stage(task, spec), **cleared)

    def _accept(self, job_id: str, spec: JobSpec, request_id: str, verb: str) -> None:
        if request_id:
            self.store.insert("requests", id=request_id, job_id=job_id)
        each = " a level" if spec.kind == "experts" else ""
        self.log(job_id, "info", f"{verb} with a budget of {spec.budget:,} steps{each}")
        for warning in json.loads(self.job(job_id)["warnings"]):
            self.log(job_id, "warning", warning)
        write_json(self.jobs_folder / job_id / "spec.json", spec.to_dict())

    def cancel(self, job_id: str) -> None:
        """The job ends once its running attempts have."""
        if self.job(job_id)["state"] in ENDED:
            return
        with self.store.transaction():
            self.store.update("jobs", job_id, cancelling=True)
            sql = "UPDATE tasks SET state = 'cancelled' WHERE job_id = ? AND state = 'queued'"
            self.store.run(sql, job_id)
            self._settle(job_id)

    def recover(self) -> None:
        """Queues again the tasks that were running when the last owner of this home died."""
        for task in self.store.run("SELECT * FROM tasks WHERE state = 'running'").fetchall():
            reason = "the coordinator was restarted; going on from the last checkpoint"
            self.end(self._attempt(task, task["attempt"]), Ending("stopped", reason))

    def start(self, task: Any) -> Attempt:
        attempt = self._attempt(task, task["attempt"] + 1)
        if attempt.stage == "train" and task["has_solution"]:
            with suppress(OSError):  # the learner will miss the file, and say so
                attempt.folder.begin_robustifying()
        with self.store.transaction():
            self.store.update("tasks", attempt.task_id, state="running", attempt=attempt.number)
            self.store.insert(
                "attempts", task_id=attempt.task_id, number=attempt.number, started_at=time.time()
            )
            self._settle(attempt.job_id)
        return attempt

    def _attempt(self, task: Any, number: int) -> Attempt:
        job_id, level = task["job_id"], task["level"]
        spec, folder = self.spec(job_id), self.folder(job_id, level)
        progress = task["stage"], task["slices"], self._settings.first_slice
        return Attempt(job_id, task["id"], number, level, spec, folder, *progress)

    def begin(self, attempt: Attempt, steps: int, versions: Mapping[str, str]) -> None:
        attempt.folder.rewind(steps)
        attempt.steps = steps = max(steps, 0)
        self.store.update("tasks", attempt.task_id, steps=steps, checkpoint_steps=steps)
        if versions:
            path = self.jobs_folder / attempt.job_id / "versions.json"
            write_json(path, dict(sorted(versions.items())))

    def report(self, attempt: Attempt, progress: Progress) -> None:
        if progress.steps <= attempt.steps:
            return  # a repeated call
        attempt.folder.append_metrics(progress.rows)
        attempt.steps, attempt.steps_per_second = progress.steps, progress.steps_per_second
        attempt.policy_lag = progress.rows[-1].get("policy_lag") if progress.rows else None
        self.store.run(
            """UPDATE tasks SET steps = ?1, mean_return = ?2, cpu_seconds = ?4,
                   furthest_steps = MAX(furthest_steps, ?1),
                   failures = CASE WHEN ?1 > furthest_steps THEN 0 ELSE failures END
               WHERE id = ?3""",
            progress.steps,
            progress.mean_return,
            attempt.task_id,
            progress.cpu_seconds,
        )

    def save(self, attempt: Attempt, steps: int, files: TaskFiles) -> None:
        attempt.folder.save(attempt.spec, steps, files)
        saved = {f"has_{name}": True for name in ("policy", "solution") if getattr(files, name)}
        self.store.update("tasks", attempt.task_id, checkpoint_steps=steps, **saved)

    def count_failure(self, attempt: Attempt) -> bool:
        """Whether the task may go on. A step further than it has ever been clears the count."""
        self.store.run("UPDATE tasks SET failures = failures + 1 WHERE id = ?", attempt.task_id)
        return self._failures(attempt) < self._settings.max_failures

    def _failures(self, attempt: Attempt) -> int:
        return self.store.one("SELECT failures FROM tasks WHERE id = ?", attempt.task_id)[0]

    def end(self, attempt: Attempt, ending: Ending) -> None:
        with self.store.transaction():
            self.store.run(
                "UPDATE attempts SET ended_at = ?, outcome = ?, error = ? "
                "WHERE task_id = ? AND number = ?",
                *(time.time(), ending.outcome, ending.error, attempt.task_id, attempt.number),
            )
            columns, severity, message = self._consequences(attempt, ending)
            measured = ("greedy_return", "best_return", "robustness", "cpu_seconds")
            columns |= {name: v for name in measured if (v := getattr(ending, name)) is not None}
            if columns["state"] == "queued" and self.job(attempt.job_id)["cancelling"]:
                columns["state"] = "cancelled"
            self.store.update("tasks", attempt.task_id, **columns)
            self.log(attempt.job_id, severity, message, attempt.level)
            self._settle(attempt.job_id)
        if ending.outcome == "finished" and attempt.level is not None:
            is_final = ending.solved and not (ending.reason or attempt.solution)
            attempt.folder.prune(attempt.spec, keep=0 if is_final else 1)

    def _consequences(self, attempt: Attempt, ending: Ending) -> tuple[dict[str, Any], str, str]:
        """The task's new columns, and a line for the log."""
        after = f"after {attempt.steps:,} steps"
        if ending.outcome == "finished":
            verdict = "trained" if attempt.level is None else "unsolved"
            message = f"{'solved' if ending.solved else verdict} {after}"
            if ending.reason and not (attempt.level is None and ending.reason.startswith("steps")):
                message += f" ({ending.reason})"
            results = {"solved": ending.solved, "reason": ending.reason or None}
            return {"state": "succeeded"} | results, "info", message
        if ending.outcome == "paused":
            columns = {"state": "queued", "stage": "search", "slices": attempt.slices + 1}
            return columns, "info", f"no route yet {after}; its next slice is longer"
        if ending.outcome == "advanced":
            # A route is distilled at once. Robustifying waits until every level has had a slice.
            slices = 1 if ending.solved else 0
            columns = {"state": "queued", "stage": ending.stage, "solved": ending.solved}
            news = "distilled, and to be robustified" if ending.solved else "found a route"
            return columns | {"slices": slices}, "info", f"{news} {after}"
        if ending.outcome == "stopped":
            if ending.error:
                return {"state": "queued"}, "warning", ending.error
            return {"state": "queued"}, "info", f"saved a checkpoint and stopped {after}"
        error = ending.error
        if ending.outcome == "failed":
            if self.count_failure(attempt):
                again = time.time() + self._settings.retry_delay * self._failures(attempt)
                return {"state": "queued", "not_before": again}, "warning", f"{error}; trying again"
            error = f"{error} ({self._failures(attempt)} failures in a row)"
        return {"state": "failed", "error": error}, "error", error

    def _settle(self, job_id: str) -> None:
        """Derives the job's state from those of its tasks."""
        job = self.job(job_id)
        find = "SELECT * FROM tasks WHERE job_id = ? AND state = ? LIMIT 1"
        state, task = next(
            (state, task)
            for state in ("running", "queued", "cancelled", "failed", "succeeded")
            if (task := self.store.one(find, job_id, state))
        )
        if state == job["state"]:
            return
        error = task["error"]
        if error and task["level"] is not None:
            count = "SELECT SUM(state = 'failed'), COUNT(*) FROM tasks WHERE job_id = ?"
            failed, levels = self.store.one(count, job_id)
            error = f"{failed} of {levels} levels failed; level {task['level']}: {error}"
        self.store.update(
            "jobs",
            job_id,
            state=state,
            error=error,
            started_at=job["started_at"] or (time.time() if state == "running" else None),
            finished_at=time.time() if state in ENDED else None,
        )
        if state in ENDED:
            self.log(job_id, "info", f"job {state}")


def _spec_columns(spec: JobSpec, warnings: Sequence[str]) -> dict[str, Any]:
    return {
        "name": spec.name,
        "spec": spec.model_dump_json(),
        "priority": spec.priority,
        "needs_gpu": spec.resources.device == "cuda",
        "task_budget": spec.budget,
        "warnings": json.dumps([*spec.warnings(), *warnings]),
    }
