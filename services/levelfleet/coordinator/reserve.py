"""Disk space that is held back, so that a full disk can still be recorded as a job's failure."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 8 * 1024 * 1024
_LOW_BYTES = 1024 * 1024


class Reserve:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "reserve"
        self._held = self._path.exists()

    def adjust(self) -> None:
        """Gives the space up when the disk is all but full, and takes it again when it is not."""
        free = shutil.disk_usage(self._folder).free
        if self._held and free < _LOW_BYTES:
            self._path.unlink(missing_ok=True)
            self._held = False
        elif not self._held and free > 4 * RESERVE_BYTES:
            self._held = True
            with suppress(OSError), self._path.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
