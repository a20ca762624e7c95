"""Folders for Ray's logs that outlast their node. Several nodes may keep theirs side by side."""

import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

KEPT = 20
"""Of nodes that have ended."""
_MARK = ".levelfleet-node"


def claim_folder(parent: Path, name: str) -> Path:
    """A new one, which stays for at least as long as this process."""
    parent.mkdir(parents=True, exist_ok=True)
    marks = sorted(parent.glob(f"*/{_MARK}"))
    for mark in [mark for mark in marks if _has_ended(mark)][:-KEPT]:
        shutil.rmtree(mark.parent, ignore_errors=True)
    now = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    folder = Path(tempfile.mkdtemp(prefix=f"{now}-{name}-", dir=parent))
    fcntl.flock(os.open(folder / _MARK, os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX)
    return folder


def _has_ended(mark: Path) -> bool:
    with suppress(OSError), mark.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False
