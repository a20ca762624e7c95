"""Gives a worker over to one snapshot, and passes on what that prints."""

import faulthandler
import logging
import os
import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from levelfleet.code.output import Transcript
from levelfleet.code.running import current, folder_of, stay_in
from levelfleet.code.snapshot import Snapshot
from levelfleet.core.errors import TaskError
from levelfleet.core.layout import CODE_NAME
from levelfleet.core.records import Records

_SEND_SECONDS = 0.2
_MOST_BYTES_KEPT = 1 << 20


class OwnCode:
    def __init__(self, worker: str) -> None:
        self._worker, self._hash, self._lock = worker, "", threading.Lock()
        self._output: _Output | None = None

    @contextmanager
    def serving(self, code_hash: str, records: Records) -> Iterator[None]:
        def log(severity: str, message: str) -> None:
            records.log(severity, f"{self._worker}: {message}")

        with self._lock:  # the thread of an abandoned attempt may still be here
            if self._hash not in ("", code_hash):
                raise TaskError(f"{self._worker} has run other code")
            if code_hash and not self._output:
                self._hash, self._output = code_hash, _Output(_own_folder() / "output")
                sys.breakpointhook = _skip_breakpoint
        if not self._output:
            stay_in(None)
            yield
            return
        with self._output.sent_to(log):
            with self._lock:
                if not current():
                    snapshot = Snapshot.loads(records.read_file(CODE_NAME), code_hash)
                    os.chdir(folder_of(snapshot))
                    stay_in(snapshot)
            yield


class _Output:
    """All that this process and its children print. A pipe could fill up, so it goes to a file."""

    def __init__(self, path: Path) -> None:
        original = os.fdopen(os.dup(2), "w", 1)
        faulthandler.enable(original)
        ours = logging.getLogger("levelfleet")
        ours.addHandler(handler := logging.StreamHandler(original))
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        ours.propagate = False
        with path.open("ab") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        sys.stdout = sys.stderr = open(1, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        self._file = path.open(encoding="utf-8", errors="replace", newline="\n")
        self._transcript, self._lock = Transcript(), threading.Lock()
        self._log: Callable[[str, str], None] | None = None
        threading.Thread(target=self._follow, name="output", daemon=True).start()

    @contextmanager
    def sent_to(self, log: Callable[[str, str], None]) -> Iterator[None]:
        self._log = log
        try:
            yield
        finally:
            sys.stdout.flush()
            self._send(is_last=True)
            self._log = None if self._log is log else self._log

    def _follow(self) -> None:
        while True:
            time.sleep(_SEND_SECONDS)
            self._send()

    def _send(self, is_last: bool = False) -> None:
        with self._lock:
            self._transcript.write(self._file.read())
            if os.fstat(self._file.fileno()).st_size > _MOST_BYTES_KEPT:
                os.truncate(self._file.name, self._file.seek(0))
            for message in self._transcript.take(is_last):
                if log := self._log:
                    log(*message)


def _own_folder() -> Path:
    """For its temporary files. Workers are killed, so each clears up after those before it."""
    for folder in Path().glob("worker-files-*"):
        if not psutil.pid_exists(int(folder.name.rpartition("-")[2])):
            shutil.rmtree(folder, ignore_errors=True)
    folder = Path(f"worker-files-{os.getpid()}").absolute()
    folder.mkdir(exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    return folder


def _skip_breakpoint(*arguments: Any, **options: Any) -> None:
    warnings.warn(
        "breakpoint() is skipped on a cluster; use `levelfleet run --serial`", stacklevel=2
    )
