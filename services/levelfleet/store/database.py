"""The SQLite database that holds the truth about jobs, tasks, attempts and logs."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from levelfleet.core.errors import ClusterError
from levelfleet.store.disk import Reserve, Room, is_full

ENDED = ("succeeded", "failed", "cancelled")

# Each script takes the store one version further. Released scripts never change.
MIGRATIONS = (
    """
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        kind TEXT NOT NULL,
        env TEXT NOT NULL,
        spec TEXT NOT NULL,
        priority INTEGER NOT NULL,
        needs_gpu INTEGER NOT NULL,
        task_budget INTEGER NOT NULL,
        warnings TEXT NOT NULL,
        state TEXT NOT NULL DEFAULT 'queued',
        cancelling INTEGER NOT NULL DEFAULT 0,
        error TEXT,
        submitted_at REAL NOT NULL,
        started_at REAL,
        finished_at REAL
    );
    CREATE INDEX jobs_by_state ON jobs (state);
    CREATE TABLE requests (id TEXT PRIMARY KEY, job_id TEXT NOT NULL REFERENCES jobs);
    CREATE TABLE tasks (
        id INTEGER PRIMARY KEY,
        job_id TEXT NOT NULL REFERENCES jobs,
        level INTEGER,
        state TEXT NOT NULL DEFAULT 'queued',
        attempt INTEGER NOT NULL DEFAULT 0,
        failures INTEGER NOT NULL DEFAULT 0,
        not_before REAL NOT NULL DEFAULT 0,
        steps INTEGER NOT NULL DEFAULT 0,
        furthest_steps INTEGER NOT NULL DEFAULT 0,
        checkpoint_steps INTEGER NOT NULL DEFAULT 0,
        has_policy INTEGER NOT NULL DEFAULT 0,
        mean_return REAL,
        solved INTEGER NOT NULL DEFAULT 0,
        greedy_return REAL,
        error TEXT,
        stage TEXT NOT NULL,
        slices INTEGER NOT NULL DEFAULT 0,
        cpu_seconds REAL NOT NULL DEFAULT 0,
        has_solution INTEGER NOT NULL DEFAULT 0,
        best_return REAL,
        robustness REAL,
        reason TEXT
    );
    CREATE INDEX tasks_by_job ON tasks (job_id, state, stage, slices);
    CREATE TABLE attempts (
        task_id INTEGER NOT NULL REFERENCES tasks,
        number INTEGER NOT NULL,
        started_at REAL NOT NULL,
        ended_at REAL,
        outcome TEXT,
        error TEXT,
        PRIMARY KEY (task_id, number)
    );
    CREATE TABLE logs (
        number INTEGER PRIMARY KEY,
        job_id TEXT NOT NULL REFERENCES jobs,
        time REAL NOT NULL,
        severity TEXT NOT NULL,
        message TEXT NOT NULL
    );
    CREATE INDEX logs_by_job ON logs (job_id);
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    """,
    """
    ALTER TABLE jobs ADD COLUMN pipeline_id TEXT REFERENCES jobs;
    ALTER TABLE jobs ADD COLUMN held INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX jobs_by_pipeline ON jobs (pipeline_id);
    ALTER TABLE tasks ADD COLUMN plan TEXT;
    ALTER TABLE tasks ADD COLUMN policy_steps INTEGER;
    CREATE TABLE dependencies (
        job_id TEXT NOT NULL REFERENCES jobs,
        source_id TEXT NOT NULL REFERENCES jobs,
        PRIMARY KEY (job_id, source_id)
    );
    CREATE INDEX dependencies_by_source ON dependencies (source_id);
    CREATE TABLE episodes (
        job_id TEXT NOT NULL REFERENCES jobs,
        suite TEXT NOT NULL,
        steps INTEGER NOT NULL,
        expert INTEGER,
        level INTEGER NOT NULL,
        episode INTEGER NOT NULL,
        env_seed INTEGER NOT NULL,
        held_out INTEGER NOT NULL,
        "return" REAL NOT NULL,
        discounted_return REAL NOT NULL,
        length INTEGER NOT NULL,
        completed INTEGER NOT NULL
    );
    CREATE INDEX episodes_by_job ON episodes (job_id);
    """,
    """
    ALTER TABLE jobs ADD COLUMN deleted INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX faults ON logs (number) WHERE severity != 'info';
    """,
    # A comparison reads more of its jobs' files, so those that are unfinished are planned again.
    """
    UPDATE tasks SET stage = 'wait', plan = NULL, state = REPLACE(state, 'running', 'queued')
        WHERE stage = 'compare' AND state != 'succeeded';
    DELETE FROM attempts WHERE task_id IN (SELECT id FROM tasks WHERE stage = 'wait');
    UPDATE jobs SET held = 1, state = REPLACE(state, 'running', 'queued')
        WHERE kind = 'compare' AND state != 'succeeded';
    """,
)


class Store:
    def __init__(self, path: Path, read_only: bool = False) -> None:
        """With `read_only`, it needs no free space, and changes nothing in the folder."""
        self._reserve, self._read_only = Reserve(path.parent), read_only
        try:
            self._db = _open_to_read(path) if read_only else self._open_to_write(path)
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > len(MIGRATIONS):
                raise ClusterError(f"{path} was written by a newer release; upgrade Levelfleet")
            if read_only and version < len(MIGRATIONS):
                with closing(self._db) as stored:
                    self._db = sqlite3.connect(":memory:", isolation_level=None)
                    stored.backup(self._db)
            for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
                self._db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
            self._db.row_factory = sqlite3.Row
            self._room = Room(self._db, path.parent)
        except sqlite3.DatabaseError as error:
            cause = "the disk is full" if is_full(path.parent) and not read_only else error
            raise ClusterError(f"cannot open the job store {path}: {cause}") from None

    def _open_to_write(self, path: Path) -> sqlite3.Connection:
        self._reserve.adjust()
        db = sqlite3.connect(path, isolation_level=None)
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        return db

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Joins the open transaction, if there is one."""
        if self._db.in_transaction:
            yield
            return
        self._keep_room()
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._db.commit()
        except BaseException:
            self._db.rollback()
            raise

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Within a transaction: an error undoes this block alone."""
        self._db.execute("SAVEPOINT block")
        try:
            yield
        except BaseException:
            if self._db.in_transaction:  # a full disk may have ended it
                self._db.execute("ROLLBACK TO block")
            raise
        finally:
            if self._db.in_transaction:
                self._db.execute("RELEASE block")

    def run(self, sql: str, *parameters: Any) -> sqlite3.Cursor:
        if not (self._db.in_transaction or sql.lstrip().startswith("SELECT")):
            self._keep_room()
        return self._db.execute(sql, parameters)

    def _keep_room(self) -> None:
        if not self._read_only:
            self._reserve.adjust()
            self._room.adjust()

    def one(self, sql: str, *parameters: Any) -> Any:
        return self.run(sql, *parameters).fetchone()

    def insert(self, table: str, **columns: Any) -> None:
        marks = ", ".join("?" * len(columns))
        self.run(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})", *columns.values())

    def update(self, table: str, row_id: str | int, **columns: Any) -> None:
        changes = ", ".join(f"{name} = ?" for name in columns)
        self.run(f"UPDATE {table} SET {changes} WHERE id = ?", *columns.values(), row_id)

    def swap_fact(self, name: str, value: str) -> str | None:
        """Stores a value, and returns the one before it."""
        before = self.one("SELECT value FROM facts WHERE name = ?", name)
        self.run("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, value)
        return before["value"] if before else None


def _open_to_read(path: Path) -> sqlite3.Connection:
    """Even to read, SQLite would make the log and its index, which a closed store does not have."""
    has_log, has_index = (Path(f"{path}-{part}").exists() for part in ("wal", "shm"))
    options = f"mode=ro&immutable={int(not has_log)}&readonly_shm={int(has_index)}"
    return sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)
