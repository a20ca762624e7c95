"""The jobs of a home."""

import json
import logging
import re
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from levelfleet.core.levels import NO_LEVELS, LevelSet
from levelfleet.core.naming import Named, pick_job, unknown_job
from levelfleet.spec.base import JobSpec, StandIn
from levelfleet.spec.job import stored_spec
from levelfleet.spec.references import UPLOAD, UPLOAD_PREFIX
from levelfleet.spec.stages import TRAIN
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.database import Database
from levelfleet.store.episodes import EpisodeTable
from levelfleet.store.folders import TaskFolder
from levelfleet.store.inputs import spec_of_upload, upload_path
from levelfleet.store.tasks import TaskTable

STORE_NAME = "jobs.sqlite"
ENDED = ("succeeded", "failed", "cancelled")
_log = logging.getLogger(__name__)
_EACH = "SELECT value FROM json_each(?)"
_CHILDREN = "SELECT id FROM jobs WHERE pipeline_id = ?1"
# The job ?1 and all below it. A pipeline's job may have jobs of its own, which have none.
_FAMILY = f"""(SELECT ?1 UNION ALL {_CHILDREN}
               UNION ALL SELECT id FROM jobs WHERE pipeline_id IN ({_CHILDREN}))"""
# A job that trains has a budget. Its evaluations are tasks too, but their steps are not its steps.
_TOTALS = """
    SELECT jobs.id, name, kind, env, priority, task_budget, warnings, jobs.state, jobs.error,
           submitted_at, started_at, finished_at, seconds_run,
           pipeline_id, held, tags, games, method,
           COUNT(tasks.id) AS tasks,
           COALESCE(SUM(steps), 0) AS steps,
           SUM(checkpoint_steps) AS checkpoint_steps,
           SUM(solved) AS solved,
           MAX(has_policy) AS has_policy,
           AVG(COALESCE(greedy_return, mean_return)) AS mean_return,
           SUM(tasks.state IN ('succeeded', 'failed')) AS done
    FROM jobs LEFT JOIN tasks
        ON tasks.job_id = jobs.id AND stage != 'wait' AND (plan ISNULL OR NOT task_budget)
    WHERE {where} GROUP BY jobs.rowid ORDER BY jobs.rowid
"""


@lru_cache(maxsize=1024)
def _spec_in(text: str) -> JobSpec:
    return stored_spec(json.loads(text))


class Store(Database):
    def __init__(self, home: Path, read_only: bool = False) -> None:
        super().__init__(home / STORE_NAME, read_only)
        self.home, self.jobs_folder = home, home / "jobs"
        self._open_jobs: tuple[int, list[Any]] = -1, []

    def job(self, job_id: str) -> "StoredJob":
        return StoredJob(self, StoredJob(self, job_id)["id"])  # which refuses an unknown one

    def find(self, text: str) -> "StoredJob":
        """The job that a user means by an id, the start of one, or a name."""
        sql = """SELECT id, name, state, submitted_at FROM jobs
                 WHERE (name = ?1 OR id BETWEEN ?1 AND ?1 || 'g') AND NOT deleted"""
        return StoredJob(self, pick_job(text, (Named(*row) for row in self.run(sql, text))))

    def jobs(self, sql: str, *parameters: Any) -> list["StoredJob"]:
        """Those that a condition picks, in the order in which they were submitted."""
        rows = self.run(f"SELECT id FROM jobs WHERE {sql} ORDER BY rowid", *parameters)
        return [StoredJob(self, job_id) for (job_id,) in rows]

    def add_job(self, job_id: str, spec: JobSpec, pipeline_id: str | None) -> "StoredJob":
        origin = {"kind": spec.kind, "env": spec.env_id, "pipeline_id": pipeline_id}
        origin["games"] = json.dumps(spec.game_ids)
        self.insert("jobs", id=job_id, submitted_at=time.time(), **origin, **_columns(spec))
        return StoredJob(self, job_id)

    def add_job_again(self, job_id: str, spec: JobSpec, pipeline_id: str | None) -> "StoredJob":
        """An imported job may be one that was deleted here. It takes that one's row and place."""
        was = self.one("SELECT rowid FROM jobs WHERE id = ? AND deleted", job_id)
        self.run("DELETE FROM jobs WHERE id = ? AND deleted", job_id)
        self.run("DELETE FROM dependencies WHERE job_id = ?", job_id)
        self.run("UPDATE tasks SET job_id = '' WHERE job_id = ?", job_id)  # see `forget`
        job = self.add_job(job_id, spec, pipeline_id)
        if was:
            self.run("UPDATE jobs SET rowid = ? WHERE id = ?", was[0], job_id)
        return job

    def source_spec(self, source: str) -> JobSpec:
        """Of what a job names: another job, which may since have been deleted, or an upload."""
        if row := self.one("SELECT spec FROM jobs WHERE id = ?", source):
            return _spec_in(row["spec"])
        is_upload = source.startswith(UPLOAD_PREFIX)
        if not (is_upload and upload_path(self.home, source).exists()) and (
            absent := self._absent(source)
        ):
            return absent
        return spec_of_upload(self.home, source) if is_upload else self.job(source).spec

    def _absent(self, source: str) -> StandIn | None:
        row = self.one("SELECT value FROM facts WHERE name = ?", f"levels of {source}")
        return StandIn(levels=json.loads(row["value"])) if row else None

    def remember_absent(self, source: str, levels: Mapping[str, LevelSet]) -> None:
        """Adds to the levels of a job or an upload that an imported job has left behind."""
        known = absent.trained_levels(self.source_spec) if (absent := self._absent(source)) else {}
        known |= {game: known.get(game, NO_LEVELS) | more for game, more in levels.items()}
        self.swap_fact(f"levels of {source}", json.dumps({g: str(v) for g, v in known.items()}))

    def open_jobs(self) -> list[Any]:
        """Rows of those that have tasks to run, in the order in which they were submitted."""
        sql = """SELECT id, priority, needs_gpu FROM jobs AS job
                 WHERE state IN ('queued', 'running') AND NOT held
                     AND EXISTS (SELECT 1 FROM tasks
                                 WHERE job_id = job.id AND state IN ('queued', 'running'))
                 ORDER BY rowid"""
        if self._db.in_transaction:  # which may yet be undone
            return self.run(sql).fetchall()
        if self._open_jobs[0] != self.changes:  # the scheduler asks many times a second
            self._open_jobs = self.changes, self.run(sql).fetchall()
        return self._open_jobs[1]

    def has_open_job_with(self, code_hash: str) -> bool:
        return bool(self.jobs("state IN ('queued', 'running') AND instr(spec, ?)", code_hash))

    def held_jobs(self) -> list["StoredJob"]:
        return self.jobs("held AND state = 'queued'")

    def deleted_jobs(self) -> list["StoredJob"]:
        return self.jobs("deleted")

    def per_level_jobs(self) -> list[Any]:
        """It hops from job to job in an index, so that other jobs and many levels cost nothing."""
        sql = """SELECT id, env, finished_at FROM jobs WHERE NOT deleted AND id IN (
                     WITH RECURSIVE found (id) AS (
                         SELECT '' UNION ALL SELECT (
                             SELECT MIN(job_id) FROM tasks INDEXED BY tasks_of_levels
                             WHERE level NOTNULL AND job_id > found.id
                         ) FROM found WHERE id NOTNULL
                     ) SELECT id FROM found
                 )"""
        return self.run(sql).fetchall()

    def running_tasks(self) -> list[Any]:
        return self.run("SELECT * FROM tasks WHERE state = 'running'").fetchall()

    def count_open_tasks(self, state: str) -> int:
        sql = """SELECT COUNT(*) FROM tasks WHERE state = ? AND job_id IN
                 (SELECT id FROM jobs WHERE state IN ('queued', 'running'))"""
        return self.one(sql, state)[0]

    def job_of_request(self, request_id: str) -> str | None:
        row = self.one("SELECT job_id FROM requests WHERE id = ?", request_id)
        return row["job_id"] if row else None

    def totals(self, job_id: str) -> Iterable[Any]:
        """Rows of a job and all below it, with sums over their tasks."""
        return self.run(_TOTALS.format(where=f"jobs.id IN {_FAMILY}"), job_id)

    def summaries(self) -> tuple[list[Any], dict[str, Any]]:
        """Every job's id, with the summary that is kept of it; and the totals of the others."""
        sql = """SELECT id, summary FROM jobs LEFT JOIN summaries ON job_id = id
                 WHERE NOT deleted ORDER BY jobs.rowid"""
        with self.savepoint():  # another process may be writing
            kept = self.run(sql).fetchall()
            others = json.dumps([job_id for job_id, summary in kept if not summary])
            rows = self.run(_TOTALS.format(where=f"jobs.id IN ({_EACH})"), others)
            return kept, {row["id"]: row for row in rows}

    def totals_to_keep(self, job_id: str | None) -> list[Any]:
        """Of that job if it has ended, or else of all that have and whose summary is not kept."""
        which = "jobs.id = ?" if job_id else "jobs.id NOT IN (SELECT job_id FROM summaries)"
        sql = _TOTALS.format(where=f"{which} AND finished_at NOTNULL AND NOT deleted")
        return self.run(sql, *filter(None, [job_id])).fetchall()

    def keep_summary(self, job_id: str, summary: bytes) -> None:
        """Until the job's row changes."""
        self.run("INSERT OR REPLACE INTO summaries VALUES (?, ?)", job_id, summary)

    def faults(self, job_id: str | None, count: int) -> list[Any]:
        """The newest warnings and errors, of all jobs or of one and its children."""
        sql = f"""SELECT time, severity, message, job_id, name
                 FROM logs INDEXED BY faults JOIN jobs ON id = job_id
                 WHERE severity != 'info' AND (?1 ISNULL OR id IN {_FAMILY})
                 ORDER BY number DESC LIMIT ?2"""
        return self.run(sql, job_id, count).fetchall()

    def newest_log(self, count: int) -> list[Any]:
        """The last lines of all jobs' logs, oldest first."""
        sql = """SELECT number, time, severity, message, job_id, pipeline_id, name
                 FROM logs JOIN jobs ON id = job_id ORDER BY number DESC LIMIT ?"""
        return self.run(sql, count).fetchall()[::-1]

    def unused_uploads(self, deleted: Iterable[str]) -> list[Path]:
        """Of these jobs. One stays while a job descends from it, as it lists its levels."""
        ancestors = f"""SELECT id FROM (
            WITH RECURSIVE older (id) AS (
                {_EACH} UNION SELECT source FROM mentions JOIN older ON job_id = id
            ) SELECT id FROM older
        ) WHERE id GLOB '{UPLOAD_PREFIX}*'"""
        is_needed = """
        SELECT 1 FROM mentions JOIN jobs ON id = job_id WHERE source = ?1 AND NOT deleted
        UNION ALL SELECT 1 FROM (
            WITH RECURSIVE heirs (id) AS (
                SELECT ?1 UNION SELECT job_id FROM mentions JOIN heirs ON source = id
            ) SELECT id FROM heirs
        ) JOIN jobs USING (id) WHERE NOT deleted LIMIT 1"""
        names = [name for (name,) in self.run(ancestors, json.dumps(list(deleted)))]
        return [
            upload_path(self.home, name)
            for name in names
            if re.fullmatch(UPLOAD, name) and not self.one(is_needed, name)
        ]


class StoredJob:
    """One job's records and folder. `job["state"]` reads a column of its row as it is now."""

    def __init__(self, store: Store, job_id: str) -> None:
        self.store, self.id = store, job_id
        self.tasks, self.episodes = TaskTable(store, job_id), EpisodeTable(store, job_id)

    def __getitem__(self, column: str) -> Any:
        if row := self.store.one(
            f"SELECT {column} FROM jobs WHERE id = ? AND NOT deleted", self.id
        ):
            return row[0]
        raise unknown_job(self.id)

    @property
    def spec(self) -> JobSpec:
        return _spec_in(self["spec"])

    @property
    def has_ended(self) -> bool:
        return self["state"] in ENDED

    @property
    def folder(self) -> Path:
        return self.store.jobs_folder / self.id

    def task_folder(self, level: int | None = None) -> TaskFolder:
        return TaskFolder(self.folder, level)

    def add_task(self, stage: str, plan: str, **columns: Any) -> None:
        """Queues a task for one worker, which gets the `plan` in its `Order`."""
        if not plan or stage == TRAIN or stage not in self.spec.stages:
            raise ValueError(
                f"a task needs a plan, and one of its spec's stages other than {TRAIN}"
            )
        state = "cancelled" if self["cancelling"] else "queued"
        self.tasks.add(stage, plan=plan, state=state, **columns)

    def children(self) -> list["StoredJob"]:
        """A pipeline's jobs, each after those that it needs."""
        return self.store.jobs("pipeline_id = ?", self.id)

    def descendants(self) -> list["StoredJob"]:
        return self.store.jobs(f"id != ?1 AND id IN {_FAMILY}", self.id)

    def child_rows(self) -> list[Any]:
        sql = "SELECT id, name, state, error FROM jobs WHERE pipeline_id = ? ORDER BY rowid"
        return self.store.run(sql, self.id).fetchall()

    def waiting_users(self) -> list["StoredJob"]:
        """The jobs that name it, and have yet to take its files."""
        sql = "id IN (SELECT job_id FROM mentions WHERE source = ?) AND held AND +state = 'queued'"
        return self.store.jobs(sql, self.id)

    def await_job(self, source_id: str) -> None:
        self.store.insert("dependencies", job_id=self.id, source_id=source_id)

    def awaited(self) -> list["StoredJob"]:
        """The jobs that it waits for, and that have not succeeded."""
        sql = "state != 'succeeded' AND id IN (SELECT source_id FROM dependencies WHERE job_id = ?)"
        return self.store.jobs(sql, self.id)

    def dependants(self) -> list["StoredJob"]:
        """The jobs that are waiting for it."""
        sql = "id IN (SELECT job_id FROM dependencies WHERE source_id = ?)"
        return self.store.jobs(f"held AND state = 'queued' AND {sql}", self.id)

    def update(self, **columns: Any) -> None:
        self.store.update("jobs", self.id, **columns)

    def replace_spec(self, spec: JobSpec) -> None:
        # Labels that were changed apart from the spec stay, unless this changes them again.
        kept = [
            label for label in ("name", "tags") if getattr(spec, label) == getattr(self.spec, label)
        ]
        # Only a training job's warnings can be put right by a change.
        kept += [] if spec.budget else ["warnings"]
        self.update(**{name: value for name, value in _columns(spec).items() if name not in kept})

    def remember_request(self, request_id: str) -> None:
        if request_id:
            self.store.insert("requests", id=request_id, job_id=self.id)

    def log(self, severity: str, message: str, level: int | None = None) -> None:
        message = message if level is None else f"level {level}: {message}"
        _log.info("%s: %s", self.id, message)
        self.store.insert(
            "logs", job_id=self.id, time=time.time(), severity=severity, message=message
        )

    def warn(self, *warnings: str) -> None:
        """Unlike a line of the log, each stays in the job's status, and is given only once."""
        known = json.loads(self["warnings"])
        for warning in (warning for warning in warnings if warning not in known):
            known.append(warning)
            self.log("warning", warning)
        self.update(warnings=json.dumps(known))

    def log_lines(self, after: int) -> list[Any]:
        """The next thousand at most, with those of its children."""
        sql = f"""SELECT number, time, severity,
                     CASE WHEN id = ?1 THEN message ELSE name || ': ' || message END AS message
                 FROM logs JOIN jobs ON id = job_id
                 WHERE id IN {_FAMILY} AND number > ?2 ORDER BY number LIMIT 1000"""
        return self.store.run(sql, self.id, after).fetchall()

    def last_log_lines(self, count: int) -> list[Any]:
        """With those of its children, oldest first."""
        sql = f"""SELECT MIN(number) - 1 FROM (
                     SELECT number FROM logs JOIN jobs ON id = job_id
                     WHERE id IN {_FAMILY} ORDER BY number DESC LIMIT ?2)"""
        return self.log_lines(self.store.one(sql, self.id, count)[0] or 0)

    def forget(self) -> None:
        """Its row stays, as its spec says which levels the policies made from it have seen."""
        for sql in (
            # The newest stays, or SQLite would hand out ids again that a worker may still know.
            "DELETE FROM tasks WHERE job_id = ? AND id < (SELECT MAX(id) FROM tasks)",
            "DELETE FROM episodes WHERE job_id = ?",
            "DELETE FROM logs WHERE job_id = ?",
            "DELETE FROM requests WHERE job_id = ?",
            "UPDATE jobs SET deleted = 1 WHERE id = ?",
        ):
            self.store.run(sql, self.id)


def _columns(spec: JobSpec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "tags": json.dumps(spec.tags),
        "spec": spec.model_dump_json(),
        "priority": spec.priority,
        "needs_gpu": isinstance(spec, TrainingSpec) and spec.resources.device == "cuda",
        "task_budget": spec.budget,
        "warnings": "[]",
    } | ({"method": spec.method} if isinstance(spec, TrainingSpec) else {})
