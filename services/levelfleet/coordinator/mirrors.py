"""The processes that copy jobs' metrics to Weights & Biases. Their faults are only warnings."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_MODULE = "levelfleet.tracking.wandb_mirror"
_LOG_NAME = "mirror.log"


class Mirrors:
    def __init__(self, home: Path, warn: Callable[[str, str], None]) -> None:
        self._home, self._warn = home, warn
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._wanted: set[str] = set()
        self._due: set[str] = set()
        """Those that start once their last process has ended."""

    def folder(self, job_id: str) -> Path:
        return self._home / "wandb" / job_id

    def start(self, job_id: str) -> None:
        """Once for each time that the job runs, however many attempts it has."""
        if job_id not in self._wanted:
            self._wanted.add(job_id)
            self._due.add(job_id)
            self.tend()

    def finish(self, job_id: str) -> None:
        self._wanted.discard(job_id)
        if (process := self._processes.get(job_id)) and process.stdin:
            process.stdin.close()

    def tend(self) -> None:
        for job_id, process in list(self._processes.items()):
            if process.poll() is not None:
                del self._processes[job_id]
                if process.returncode:
                    self._warn(job_id, f"wandb: {self._last_words(job_id)}; the job goes on")
        for job_id in self._due - self._processes.keys():
            self._due.remove(job_id)
            try:
                self._processes[job_id] = self._launch(job_id)
            except OSError as error:
                self._warn(job_id, f"wandb: cannot start: {error.strerror}; the job goes on")
            if job_id not in self._wanted:
                self.finish(job_id)

    def close(self, seconds: float) -> None:
        """Gives them so long to send the rest."""
        for job_id in list(self._wanted):
            self.finish(job_id)
        deadline = time.monotonic() + seconds
        while self._processes and time.monotonic() < deadline:
            time.sleep(0.05)
            self.tend()
        for job_id, process in self._processes.items():
            process.kill()
            process.wait()
            self._warn(job_id, f"wandb: unsent data is left in {self.folder(job_id)}")

    def _launch(self, job_id: str) -> subprocess.Popen[bytes]:
        folder = self.folder(job_id)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _LOG_NAME).open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-m", _MODULE, self._home / "jobs" / job_id, folder],
                env={"WANDB_ERROR_REPORTING": "false"} | dict(os.environ),
                cwd=self._home / "jobs" / job_id,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _last_words(self, job_id: str) -> str:
        with suppress(OSError, IndexError):
            text = (self.folder(job_id) / _LOG_NAME).read_text(errors="replace")
            return text.strip().splitlines()[-1][:300]
        return "its process died"
