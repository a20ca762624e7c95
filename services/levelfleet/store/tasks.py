"""A job's tasks. `migrations.py` lists the columns of their rows."""

import sqlite3
import time
from typing import Any

from levelfleet.core.records import Progress
from levelfleet.store.database import Database


class TaskTable:
    def __init__(self, db: Database, job_id: str) -> None:
        self._db, self._job_id = db, job_id

    def add(self, stage: str, **columns: Any) -> None:
        self._db.insert("tasks", job_id=self._job_id, stage=stage, **columns)

    def update(self, task_id: int, **columns: Any) -> None:
        self._db.update("tasks", task_id, **columns)

    def where(self, **equal: Any) -> list[Any]:
        return self._select("*", equal, "ORDER BY id").fetchall()

    def first(self, **equal: Any) -> Any:
        return self._select("*", equal, "LIMIT 1").fetchone()

    def count(self, **equal: Any) -> int:
        return self._select("COUNT(*)", equal).fetchone()[0]

    def _select(self, columns: str, equal: dict[str, Any], ending: str = "") -> sqlite3.Cursor:
        conditions = "".join(f" AND {name} IS ?" for name in equal)
        sql = f"SELECT {columns} FROM tasks WHERE job_id = ?{conditions} {ending}"
        return self._db.run(sql, self._job_id, *equal.values())

    def of_levels(self, *columns: str) -> list[dict[str, Any]]:
        """Only these columns, as a job can have 100,000 levels."""
        rows = self._select(", ".join(columns), {}, "AND level NOTNULL ORDER BY level")
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def spending(self) -> Any:
        """Of those that train: how many are done and left, and what they have used."""
        sql = """SELECT SUM(NOT open), SUM(open), SUM(open * steps),
                        SUM(cpu_seconds), SUM(open * cpu_seconds)
                 FROM (SELECT state IN ('queued', 'running') AS open, steps, cpu_seconds
                       FROM tasks WHERE job_id = ? AND plan ISNULL AND stage != 'wait')"""
        return self._db.one(sql, self._job_id)

    def next_ready(self, stage: str) -> Any:
        """Those that have had the fewest slices come first."""
        sql = """SELECT * FROM tasks
                 WHERE job_id = ? AND state = 'queued' AND stage = ? AND not_before <= ?
                 ORDER BY slices, id LIMIT 1"""
        return self._db.one(sql, self._job_id, stage, time.time())

    def of_policies_after(self, steps: int) -> list[int]:
        """The ids of those that play a policy of a later step."""
        sql = "SELECT id FROM tasks WHERE job_id = ? AND policy_steps > ?"
        return [task_id for (task_id,) in self._db.run(sql, self._job_id, steps)]

    def newest_started(self, stage: str, count: int) -> list[Any]:
        sql = (
            "SELECT * FROM tasks WHERE job_id = ? AND stage = ? AND steps ORDER BY id DESC LIMIT ?"
        )
        return self._db.run(sql, self._job_id, stage, count).fetchall()

    def set_all(self, state: str, error: str | None = None, among: str | None = None) -> None:
        """`among` limits it to the tasks in that state."""
        sql = "UPDATE tasks SET state = ?, error = ? WHERE job_id = ? AND state = IFNULL(?, state)"
        self._db.run(sql, state, error, self._job_id, among)

    def clear(self) -> None:
        self._db.run("DELETE FROM tasks WHERE job_id = ?", self._job_id)

    def record_progress(self, task_id: int, progress: Progress) -> None:
        """A step further than it has ever been clears the count of failures."""
        sql = """UPDATE tasks SET steps = ?2, mean_return = ?3, cpu_seconds = ?4,
                     furthest_steps = MAX(furthest_steps, ?2),
                     failures = CASE WHEN ?2 > furthest_steps THEN 0 ELSE failures END
                 WHERE id = ?1"""
        self._db.run(sql, task_id, progress.steps, progress.mean_return, progress.cpu_seconds)
