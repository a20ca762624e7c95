"""The connection to the job store, and its transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from levelfleet.core.errors import ClusterError
from levelfleet.store.disk import has_plenty, is_full
from levelfleet.store.migrations import MIGRATIONS

_SPARE_BYTES = 4 * 1024 * 1024
# About 1 MB, after which SQLite writes its log from the start again.
_LOG_PAGES = 250


class Database:
    def __init__(self, path: Path, read_only: bool = False) -> None:
        """With `read_only`, it needs no free space, and changes nothing in the folder."""
        self._folder, self._read_only = path.parent, read_only
        self._keeps_room = not read_only
        self._has_grown_log = False  # SQLite removes the log when it closes
        try:
            self._db = _open_to_read(path) if read_only else _open_to_write(path)
            self._migrate(path)
            self._db.row_factory = sqlite3.Row
        except sqlite3.DatabaseError as error:
            cause = "the disk is full" if is_full(path.parent) and not read_only else error
            raise ClusterError(f"cannot open the job store {path}: {cause}") from None

    def _migrate(self, path: Path) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > max(MIGRATIONS):
            raise ClusterError(f"{path} was written by a newer release; upgrade Levelfleet")
        if 0 < version < min(MIGRATIONS):
            raise ClusterError(f"{path} is older than the first release; use another home")
        if self._read_only and version < max(MIGRATIONS):
            with closing(self._db) as stored:
                self._db = sqlite3.connect(":memory:", isolation_level=None)
                stored.backup(self._db)
        for number, script in MIGRATIONS.items():
            if number > version:
                self._db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")

    @property
    def changes(self) -> int:
        """Grows with each row that is written."""
        return self._db.total_changes

    def be_brief(self) -> None:
        """It is about to be closed, which syncs it and gives up the room in its log anyway."""
        self._keeps_room = False
        self._db.execute("PRAGMA synchronous = NORMAL")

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
        """Unused pages inside the store and its log, which no other program can take."""
        sql = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        is_short = not self._has_grown_log or self.one(sql)[0] < _SPARE_BYTES / 2
        if is_short and self._keeps_room and has_plenty(self._folder):
            # Neither file shrinks when a large value is deleted.
            sql = "INSERT OR REPLACE INTO facts VALUES ('room', zeroblob(?))"
            self._db.execute(sql, [_SPARE_BYTES])
            self._db.execute("DELETE FROM facts WHERE name = 'room'")
            self._has_grown_log = True

    def one(self, sql: str, *parameters: Any) -> Any:
        return self.run(sql, *parameters).fetchone()

    def insert(self, table: str, **columns: Any) -> None:
        names, marks = '", "'.join(columns), ", ".join("?" * len(columns))
        self.run(f'INSERT INTO {table} ("{names}") VALUES ({marks})', *columns.values())

    def update(self, table: str, row_id: str | int, **columns: Any) -> None:
        changes = ", ".join(f"{name} = ?" for name in columns)
        self.run(f"UPDATE {table} SET {changes} WHERE id = ?", *columns.values(), row_id)

    def swap_fact(self, name: str, value: str) -> str | None:
        """Stores a value, and returns the one before it."""
        before = self.one("SELECT value FROM facts WHERE name = ?", name)
        self.run("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, value)
        return before["value"] if before else None


def _open_to_write(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None)
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
    db.execute(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")
    return db


def _open_to_read(path: Path) -> sqlite3.Connection:
    """Even to read, SQLite would make the log and its index, which a closed store does not have."""
    has_log, has_index = (Path(f"{path}-{part}").exists() for part in ("wal", "shm"))
    options = f"mode=ro&immutable={int(not has_log)}&readonly_shm={int(has_index)}"
    return sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)
