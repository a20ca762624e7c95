"""The episodes that a job's tasks have played."""

from collections.abc import Iterable
from typing import Any

from levelfleet.store.database import Database

COLUMNS = {
    "suite": "string", "steps": "int64", "expert": "int64", "level": "int64", "episode": "int64",
    "env_seed": "int64", "held_out": "bool", "return": "float64", "discounted_return": "float64",
    "length": "int64", "completed": "bool", "env": "string",
}  # fmt: skip
"""With Arrow's names for their types."""


class EpisodeTable:
    def __init__(self, db: Database, job_id: str) -> None:
        self._db, self._job_id = db, job_id

    def add(self, *values: Any) -> None:
        self._db.insert("episodes", job_id=self._job_id, **dict(zip(COLUMNS, values, strict=True)))

    def copy_from(self, job_id: str, steps: int) -> None:
        """Those of another job's policies up to a step."""
        names = ", ".join(f'"{name}"' for name in COLUMNS)
        sql = f"""INSERT INTO episodes (job_id, {names})
                  SELECT ?, {names} FROM episodes WHERE job_id = ? AND steps <= ?"""
        self._db.run(sql, self._job_id, job_id, steps)

    def complete(self) -> list[Any]:
        """A policy's episodes count only once all are in, as the first to come are the shortest."""
        sql = """SELECT * FROM episodes WHERE job_id = ?1 AND steps NOT IN (
                     SELECT policy_steps FROM tasks
                     WHERE job_id = ?1 AND stage = 'play' AND state != 'succeeded'
                 ) ORDER BY steps, suite, env, expert, level, episode"""
        return self._db.run(sql, self._job_id).fetchall()

    def rows(self, steps: int | None = None) -> Iterable[Any]:
        """All that there are, or those of the policy of one step."""
        sql = """SELECT * FROM episodes WHERE job_id = ?1 AND (?2 ISNULL OR steps = ?2)
                 ORDER BY env, expert, level, episode"""
        return self._db.run(sql, self._job_id, steps)

    def mean_return(self) -> float | None:
        return self._db.one('SELECT AVG("return") FROM episodes WHERE job_id = ?', self._job_id)[0]

    def drop_after(self, steps: int) -> None:
        self._db.run("DELETE FROM episodes WHERE job_id = ? AND steps > ?", self._job_id, steps)
