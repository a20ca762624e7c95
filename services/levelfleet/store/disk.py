"""Keeps room for the job store, so that a full disk can still be recorded as a job's failure."""

import errno
import os
import shutil
from pathlib import Path

RESERVE_BYTES = 8 * 1024 * 1024
"""What our own files leave free. A file system that copies on write cannot reuse a page."""
_LOW_BYTES = 1024 * 1024


def check_room(folder: Path, size: int) -> None:
    if shutil.disk_usage(folder).free < size + RESERVE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _LOW_BYTES


def has_plenty(folder: Path) -> bool:
    return shutil.disk_usage(folder).free > 4 * RESERVE_BYTES
