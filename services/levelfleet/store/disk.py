"""Keeps room for the job store, so that a full disk can still be recorded as a job's failure."""

import errno
import os
import shutil
import sqlite3
from pathlib import Path

RESERVE_BYTES = 8 * 1024 * 1024
"""What our own files leave free. A file system that copies on write cannot reuse a page."""
_LOW_BYTES = 1024 * 1024
_ROOM_BYTES = 4 * 1024 * 1024
# About 1 MB, after which SQLite writes its log from the start again.
_LOG_PAGES = 250


class SparePages:
    """Unused pages inside the store and its log, which no other program can take."""

    def __init__(self, db: sqlite3.Connection, folder: Path) -> None:
        self._db, self._folder = db, folder
        self._has_grown_log = False  # SQLite removes the log when it closes
        self._least_pages = _ROOM_BYTES // 2 // db.execute("PRAGMA page_size").fetchone()[0]
        db.execute(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")

    def top_up(self) -> None:
        """Neither file shrinks when a large value is deleted."""
        unused = self._db.execute("PRAGMA freelist_count").fetchone()[0]
        if (unused < self._least_pages or not self._has_grown_log) and _has_plenty(self._folder):
            sql = "INSERT OR REPLACE INTO facts VALUES ('room', zeroblob(?))"
            self._db.execute(sql, [_ROOM_BYTES])
            self._db.execute("DELETE FROM facts WHERE name = 'room'")
            self._has_grown_log = True


def check_room(folder: Path, size: int) -> None:
    if shutil.disk_usage(folder).free < size + RESERVE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _LOW_BYTES


def _has_plenty(folder: Path) -> bool:
    return shutil.disk_usage(folder).free > 4 * RESERVE_BYTES
