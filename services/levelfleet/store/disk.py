"""Disk space that is held back, so that a full disk can still be recorded as a job's failure."""

import os
import shutil
import sqlite3
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 8 * 1024 * 1024
_LOW_BYTES = 1024 * 1024
_ROOM_BYTES = 4 * 1024 * 1024
# About 1 MB, after which SQLite writes its log from the start again.
_LOG_PAGES = 250


class Reserve:
    """A file that is given up when the disk is all but full.

    It lets the store open, and serves file systems that copy on write.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "reserve"
        self._held = self._path.exists()

    def adjust(self) -> None:
        if self._held and is_full(self._folder):
            self._path.unlink(missing_ok=True)
            self._held = False
        elif not self._held and _has_plenty(self._folder):
            self._held = True
            with suppress(OSError), self._path.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)


class Room:
    """Unused pages inside the store and its log.

    Whatever filled the disk may take the reserve as soon as that is given up, but not these.
    """

    def __init__(self, db: sqlite3.Connection, folder: Path) -> None:
        self._db, self._folder = db, folder
        self._has_grown_log = False  # SQLite removes the log when it closes
        self._least_pages = _ROOM_BYTES // 2 // db.execute("PRAGMA page_size").fetchone()[0]
        db.execute(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")

    def adjust(self) -> None:
        """Neither file shrinks when a large value is deleted."""
        unused = self._db.execute("PRAGMA freelist_count").fetchone()[0]
        if (unused < self._least_pages or not self._has_grown_log) and _has_plenty(self._folder):
            sql = "INSERT OR REPLACE INTO facts VALUES ('room', zeroblob(?))"
            self._db.execute(sql, [_ROOM_BYTES])
            self._db.execute("DELETE FROM facts WHERE name = 'room'")
            self._has_grown_log = True


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _LOW_BYTES


def _has_plenty(folder: Path) -> bool:
    return shutil.disk_usage(folder).free > 4 * RESERVE_BYTES
