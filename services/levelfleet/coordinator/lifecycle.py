"""Every change of state that a job can go through. The scheduler and serial runs both use it."""

import json
import logging
import secrets
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from levelfleet.coordinator import dependencies
from levelfleet.coordinator.attempt import Attempt
from levelfleet.coordinator.episodes import record_episodes, write_results
from levelfleet.coordinator.inheritance import has_more_to_do, next_stage
from levelfleet.coordinator.mirrors import Mirrors
from levelfleet.coordinator.outcomes import write_outcome
from levelfleet.coordinator.planning import Planner
from levelfleet.coordinator.rewinding import refuse_to_start_over, rewind
from levelfleet.coordinator.states import state_of_members, state_of_tasks
from levelfleet.core.errors import BadInput, cause_of
from levelfleet.core.files import write_json
from levelfleet.core.formats.changes import changes_between
from levelfleet.core.formats.layout import SPEC_NAME, STATUS_NAME, VERSIONS_NAME
from levelfleet.core.records import Ending, Progress, TaskFiles
from levelfleet.core.settings import Settings
from levelfleet.jobs.pipeline.spec import PipelineSpec
from levelfleet.spec.base import JobSpec
from levelfleet.spec.job import stored_spec, with_job_ids
from levelfleet.spec.references import UPLOAD_PREFIX
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import blame_job
from levelfleet.store.database import ENDED, Store
from levelfleet.store.folders import TaskFolder
from levelfleet.store.history import History
from levelfleet.store.inputs import spec_of_replay, upload_path

STORE_NAME = "jobs.sqlite"

_log = logging.getLogger(__name__)


class UnknownJob(BadInput):
    pass


@lru_cache(maxsize=1024)
def _stored_spec(text: str) -> JobSpec:
    return stored_spec(json.loads(text))


class Lifecycle:
    def __init__(self, home: Path, settings: Settings, read_only: bool = False) -> None:
        self.store = Store(home / STORE_NAME, read_only)
        self.home, self.jobs_folder = home, home / "jobs"
        self._settings = settings
        self.mirrors = Mirrors(home, self._warn_unless_deleted)

    def job(self, job_id: str) -> Any:
        if row := self.store.one("SELECT * FROM jobs WHERE id = ? AND NOT deleted", job_id):
            return row
        raise UnknownJob(f"there is no job {job_id[:60]!r}; `levelfleet jobs` lists them")

    def spec(self, job_id: str) -> JobSpec:
        return _stored_spec(self.job(job_id)["spec"])

    def source_spec(self, source: str) -> JobSpec:
        """Of what a job names: another job, which may since have been deleted, or an upload."""
        if source.startswith(UPLOAD_PREFIX):
            return spec_of_replay(upload_path(self.home, source))
        row = self.store.one("SELECT spec FROM jobs WHERE id = ?", source)
        return _stored_spec(row["spec"]) if row else self.spec(source)

    def folder(self, job_id: str, level: int | None) -> TaskFolder:
        return TaskFolder(self.jobs_folder / job_id, level)

    def open_jobs(self) -> list[Any]:
        """Jobs that have tasks to run, in the order in which they were submitted."""
        sql = """SELECT id, priority, needs_gpu FROM jobs
                 WHERE state IN ('queued', 'running') AND NOT held AND kind != 'pipeline'
                 ORDER BY rowid"""
        return self.store.run(sql).fetchall()

    def members(self, job_id: str) -> list[Any]:
        """A pipeline's jobs, each after those that it needs. Any other job has none."""
        sql = "SELECT id, name, state, error FROM jobs WHERE pipeline_id = ? ORDER BY rowid"
        return self.store.run(sql, job_id).fetchall()

    def next_tasks(self, job_id: str) -> list[Any]:
        """The next ready task of each stage. Those that have had the fewest slices come first."""
        sql = """SELECT * FROM tasks
                 WHERE job_id = ? AND state = 'queued' AND stage = ? AND not_before <= ?
                 ORDER BY slices, id LIMIT 1"""
        stages = self.spec(job_id).stages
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

    def warn(self, job_id: str, warnings: Sequence[str]) -> None:
        known = json.loads(self.job(job_id)["warnings"])
        for warning in (warning for warning in warnings if warning not in known):
            known.append(warning)
            self.log(job_id, "warning", warning)
        self.store.update("jobs", job_id, warnings=json.dumps(known))

    def _warn_unless_deleted(self, job_id: str, warning: str) -> None:
        with suppress(UnknownJob):
            self.warn(job_id, [warning])

    def submit(self, spec: JobSpec, request_id: str = "", warnings: Sequence[str] = ()) -> str:
        job_id, members = _new_id(), spec.jobs if isinstance(spec, PipelineSpec) else {}
        ids = {key: _new_id() for key in members}
        try:
            with self.store.transaction():
                self._add(job_id, spec, request_id, warnings)
                for key, member in members.items():
                    with blame_job(key):
                        self._add(ids[key], with_job_ids(member, ids), pipeline_id=job_id)
                self._settle(*ids.values(), job_id)
        except BaseException:
            for made in (job_id, *ids.values()):
                shutil.rmtree(self.jobs_folder / made, ignore_errors=True)
            raise
        return job_id

    def _add(
        self,
        job_id: str,
        spec: JobSpec,
        request_id: str = "",
        warnings: Sequence[str] = (),
        pipeline_id: str | None = None,
    ) -> None:
        origin = {"kind": spec.kind, "env": spec.env_id, "pipeline_id": pipeline_id}
        self.store.insert("jobs", id=job_id, submitted_at=time.time(), **origin, **_columns(spec))
        self._accept(job_id, spec, request_id, "submitted", warnings)
        write_json(self.jobs_folder / job_id / SPEC_NAME, spec.to_dict())
        dependencies.plan_or_hold(self, job_id, spec, in_pipeline=pipeline_id is not None)

    def resume(
        self, job_id: str, spec: JobSpec, request_id: str = "", warnings: Sequence[str] = ()
    ) -> None:
        """Queues what is left of a job that has ended, under an amended spec."""
        state, stopped = self.job(job_id)["state"], self._stopped_members(job_id)
        if state not in ENDED and not stopped:
            raise BadInput(f"job {job_id} is {state}; only one that has ended can resume")
        if not (stopped or self._tasks_left(job_id, spec)):
            advice = _how_to_go_further(self.spec(job_id))
            raise BadInput(f"job {job_id} has nothing left to do{advice}")
        self.check_checkpoints(job_id, spec)
        with self.store.transaction():
            self._reopen(job_id, spec, request_id, warnings)

    def check_checkpoints(self, job_id: str, spec: JobSpec) -> None:
        """Refuses if going on under this spec would make any task start over."""
        for task in self._tasks_left(job_id, spec):
            refuse_to_start_over(self, task)
        for member in self.members(job_id):
            self.check_checkpoints(member["id"], self.spec(member["id"]))

    def _stopped_members(self, job_id: str) -> list[str]:
        return [m["id"] for m in self.members(job_id) if m["state"] in ("failed", "cancelled")]

    def _tasks_left(self, job_id: str, spec: JobSpec) -> list[Any]:
        before = self.spec(job_id)
        tasks = self.store.run("SELECT * FROM tasks WHERE job_id = ?", job_id)
        return [task for task in tasks if has_more_to_do(task, before, spec)]

    def _reopen(
        self, job_id: str, spec: JobSpec, request_id: str = "", warnings: Sequence[str] = ()
    ) -> None:
        job, left = self.job(job_id), self._tasks_left(job_id, spec)
        steps = self.store.one("SELECT TOTAL(checkpoint_steps) FROM tasks WHERE job_id = ?", job_id)
        changes = list(changes_between(self.spec(job_id).to_dict(), spec.to_dict(), int(steps[0])))
        self.store.run("UPDATE tasks SET state = 'succeeded' WHERE job_id = ?", job_id)
        for task in left:
            self.queue_again(job_id, task, spec, task["id"])
        # Only a training job's warnings can be put right by a change.
        kept = {} if isinstance(spec, TrainingSpec) else {"warnings": job["warnings"]}
        self.store.update("jobs", job_id, cancelling=False, **_columns(spec) | kept)
        self._accept(job_id, spec, request_id, "resumed", warnings)
        for change in changes:
            self.log(job_id, "info", f"changed {change}")
        if spec.kind == "train":
            write_results(self, job_id)  # its scores are final no more, if it trains on
        History(self.jobs_folder / job_id).add(changes)
        write_json(self.jobs_folder / job_id / SPEC_NAME, spec.to_dict())
        for member in self._stopped_members(job_id):
            self._reopen(member, self.spec(member))
        if job["held"]:
            dependencies.review(self, job_id)
        self._settle(job_id)

    def queue_again(self, job_id: str, task: Any, spec: JobSpec, task_id: int) -> None:
        """Queues the task with this id, to go on from where the row `task` had got to."""
        cleared: dict[str, Any] = {"failures": 0, "not_before": 0, "error": None, "reason": None}
        if not (task["solved"] and task["has_solution"]):  # a new policy has to earn its verdict
            cleared |= {"solved": False, "greedy_return": None}
        self.store.update("tasks", task_id, state="queued", stage=next_stage(task, spec), **cleared)

    def _accept(
        self, job_id: str, spec: JobSpec, request_id: str, verb: str, warnings: Sequence[str]
    ) -> None:
        if request_id:
            self.store.insert("requests", id=request_id, job_id=job_id)
        each = " a level" if spec.kind == "experts" else ""
        budget = f" with a budget of {spec.budget:,} steps{each}" if spec.budget else ""
        self.log(job_id, "info", verb + budget)
        self.warn(job_id, [*spec.warnings(), *warnings, *spec.check_sources(self.source_spec)])

    def cancel(self, job_id: str) -> None:
        """The job ends once its running attempts have."""
        if self.job(job_id)["state"] in ENDED:
            return
        with self.store.transaction():
            self.store.update("jobs", job_id, cancelling=True)
            for member in reversed(self.members(job_id)):
                self.cancel(member["id"])
            sql = "UPDATE tasks SET state = 'cancelled' WHERE job_id = ? AND state = 'queued'"
            self.store.run(sql, job_id)
            self._settle(job_id)

    def recover(self) -> None:
        """Queues again the tasks that were running when the last owner of this home died."""
        for task in self.store.run("SELECT * FROM tasks WHERE state = 'running'").fetchall():
            reason = "the coordinator was restarted; going on from the last checkpoint"
            self.end(self._attempt(task, task["attempt"]), Ending("stopped", reason))
        sql = "SELECT id FROM jobs WHERE held AND state = 'queued' AND kind = 'compare'"
        for (job_id,) in self.store.run(sql).fetchall():
            with self.store.transaction():
                dependencies.review(self, job_id)
                self._settle(job_id)

    def start(self, task: Any) -> Attempt:
        attempt = self._attempt(task, task["attempt"] + 1)
        if attempt.robustifies:
            with suppress(OSError):  # the learner will miss the file, and say so
                attempt.folder.begin_robustifying()
        with self.store.transaction():
            self.store.update("tasks", attempt.task_id, state="running", attempt=attempt.number)
            self.store.insert(
                "attempts", task_id=attempt.task_id, number=attempt.number, started_at=time.time()
            )
            self._settle(attempt.job_id)
        if isinstance(attempt.spec, TrainingSpec) and attempt.spec.wandb:
            self.mirrors.start(attempt.job_id)
        return attempt

    def _attempt(self, task: Any, number: int) -> Attempt:
        job_id, level = task["job_id"], task["level"]
        spec, folder = self.spec(job_id), self.folder(job_id, level)
        progress = task["stage"], task["slices"], self._settings.first_slice
        attempt = Attempt(job_id, task["id"], number, level, spec, folder, *progress)
        attempt.plan = task["plan"] or ""
        if spec.kind == "train" and not attempt.plan:
            found = attempt.training.trained_levels(self.source_spec)
            attempt.trained_levels = {game: str(levels) for game, levels in found.items()}
        return attempt

    def begin(self, attempt: Attempt, steps: int, versions: Mapping[str, str]) -> None:
        rewind(self, attempt, steps)
        attempt.steps = steps
        if versions:
            path = self.jobs_folder / attempt.job_id / VERSIONS_NAME
            write_json(path, dict(sorted(versions.items())))

    def report(self, attempt: Attempt, progress: Progress) -> None:
        if progress.steps <= attempt.steps:
            return  # a repeated call
        attempt.folder.append_metrics(progress.rows)
        attempt.steps, attempt.steps_per_second = progress.steps, progress.steps_per_second
        attempt.newest = progress.rows[-1] if progress.rows else {}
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
        if attempt.plan:
            return attempt.folder.save_output(attempt.output, files.output)
        if files.experience:
            return attempt.folder.save_experience(files.experience_number, files.experience)
        if attempt.level is None:
            history = History(self.jobs_folder / attempt.job_id)
            files = files._replace(policy=history.stamp(attempt.training, files.policy))
        attempt.folder.save(attempt.training, steps, files)
        saved: dict[str, Any] = {"checkpoint_steps": steps} if files.checkpoint else {}
        saved |= {f"has_{name}": True for name in ("policy", "solution") if getattr(files, name)}
        with self.store.transaction():
            self.store.update("tasks", attempt.task_id, **saved)
            if attempt.training.keeps_policy(steps):
                Planner(self, attempt.job_id).plan_evaluation(attempt.training, steps)

    def count_failure(self, attempt: Attempt) -> bool:
        """Whether the task may go on. A step further than it has ever been clears the count."""
        self.store.run("UPDATE tasks SET failures = failures + 1 WHERE id = ?", attempt.task_id)
        return self._failures(attempt) < self._settings.max_failures

    def _failures(self, attempt: Attempt) -> int:
        return self.store.one("SELECT failures FROM tasks WHERE id = ?", attempt.task_id)[0]

    def end(self, attempt: Attempt, ending: Ending) -> None:
        """An ending that cannot be recorded fails the task, which would otherwise run for ever."""
        try:
            self._end(attempt, ending)
        except Exception as error:
            _log.info("%s: cannot record an ending", attempt.job_id, exc_info=True)
            cause = cause_of(error)
            cause = cause if isinstance(error, BadInput) else f"cannot store its results: {cause}"
            return self._end(attempt, Ending("hopeless", cause))
        if ending.outcome == "finished" and attempt.level is not None:
            is_final = ending.solved and not (ending.reason or attempt.solution)
            with suppress(OSError):  # they only take up room
                attempt.folder.prune(attempt.training, keep=0 if is_final else 1)
                attempt.folder.drop_experience()

    def _end(self, attempt: Attempt, ending: Ending) -> None:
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
            if ending.outcome == "finished" and attempt.stage == "play":
                record_episodes(self, attempt, ending)
            elif ending.outcome == "finished" and not attempt.plan and attempt.training.evaluation:
                Planner(self, attempt.job_id).plan_evaluation(attempt.training, attempt.steps)
                write_results(self, attempt.job_id)  # its last policy may have its scores already
            self._settle(attempt.job_id)

    def _consequences(self, attempt: Attempt, ending: Ending) -> tuple[dict[str, Any], str, str]:
        """The task's new columns, and a line for the log."""
        if ending.outcome not in ("failed", "hopeless"):
            return attempt.consequences(ending)
        error = ending.error
        if ending.outcome == "failed":
            if self.count_failure(attempt):
                again = time.time() + self._settings.retry_delay * self._failures(attempt)
                return {"state": "queued", "not_before": again}, "warning", f"{error}; trying again"
            error = f"{error} ({self._failures(attempt)} failures in a row)"
        return {"state": "failed", "error": error}, "error", error

    def _settle(self, *job_ids: str) -> None:
        """Derives each job's state from those of its parts, and passes on any change."""
        for job in map(self.job, job_ids):
            if job["kind"] == "pipeline":
                state, error = state_of_members(self.members(job["id"]), job)
            else:
                state, error = state_of_tasks(self.store, job)
            if state == job["state"]:
                continue
            self.store.update(
                "jobs",
                job["id"],
                state=state,
                error=error,
                started_at=job["started_at"] or (time.time() if state == "running" else None),
                finished_at=time.time() if state in ENDED else None,
            )
            if job["state"] in ENDED:
                (self.jobs_folder / job["id"] / STATUS_NAME).unlink(missing_ok=True)
            if state in ENDED:
                self.log(job["id"], "info", f"job {state}")
                write_outcome(self, job["id"])
                self.mirrors.finish(job["id"])
                for held in dependencies.held_for(self, job["id"]):
                    if self.job(held)["state"] not in ENDED:  # an earlier one may have ended it
                        dependencies.review(self, held)
                        self._settle(held)
            if job["pipeline_id"]:
                self._settle(job["pipeline_id"])


def _new_id() -> str:
    return f"j{secrets.token_hex(5)}"


def _how_to_go_further(spec: JobSpec) -> str:
    if not isinstance(spec, TrainingSpec):
        return ""
    caps = f"steps ({spec.budget:,}) or time_limit ({spec.time_limit or 'none'})"
    return f"; to go further, raise what stopped it: {caps}"


def _columns(spec: JobSpec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "spec": spec.model_dump_json(),
        "priority": spec.priority,
        "needs_gpu": isinstance(spec, TrainingSpec) and spec.resources.device == "cuda",
        "task_budget": spec.budget,
        "warnings": "[]",
    }
