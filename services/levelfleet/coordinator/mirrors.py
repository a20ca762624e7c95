"""The processes that copy jobs' metrics to Weights & Biases. Their faults are only warnings."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# With -m, a file of the user's such as random.py could shadow a module.
_ENTRY = "import sys; sys.path.pop(0); from levelfleet.coordinator.wandb_mirror import main; main()"
_LOG_NAME = "mirror.log"
_SURROUNDINGS = "LEVELFLEET_USER_SURROUNDINGS"
_FIRST_DELAY_SECONDS = 2
_MAX_DELAY_SECONDS = 600


def user_surroundings() -> dict[str, str]:
    """A variable that carries to the mirrors what a coordinator is started without.

    W&B finds its server, its mode and its key under HOME and in the working folder.
    """
    variables = {name: v for name, v in os.environ.items() if name.lower().endswith("_proxy")}
    variables["HOME"] = os.path.expanduser("~")  # noqa: PTH111 (it never raises)
    return {_SURROUNDINGS: json.dumps([f"/proc/{os.getpid()}/cwd", variables])}


def mirror_folder(home: Path, job_id: str) -> Path:
    return home / "wandb" / job_id


class Mirrors:
    def __init__(self, home: Path, warn: Callable[[str, str], None]) -> None:
        self._home, self._warn = home, warn
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._wanted: set[str] = set()
        self._due: dict[str, float] = {}
        """When each may start, once its last process has ended."""
        self._last_tries: set[str] = set()
        """Those whose process was started after their job had ended."""
        self._failures: Counter[str] = Counter()

    def start(self, job_id: str) -> None:
        """Once for each time that the job runs, however many attempts it has."""
        if job_id not in self._wanted:
            self._wanted.add(job_id)
            self._last_tries.discard(job_id)
            self._due[job_id] = 0.0
            self.tend()

    def finish(self, job_id: str) -> None:
        self._wanted.discard(job_id)
        if (process := self._processes.get(job_id)) and process.stdin:
            process.stdin.close()

    def tend(self) -> None:
        """Starts again those that have died: ever more rarely, and once after the job's end."""
        for job_id, process in list(self._processes.items()):
            if process.poll() is not None:
                del self._processes[job_id]
                if process.returncode:
                    self._fail(job_id, self._last_words(job_id))
        for job_id in self._due.keys() - self._processes.keys():
            if job_id not in self._wanted:
                self._last_tries.add(job_id)
            elif time.monotonic() < self._due[job_id]:
                continue
            del self._due[job_id]
            try:
                self._processes[job_id] = self._launch(job_id)
            except OSError as error:
                self._fail(job_id, f"cannot start: {error.strerror}")
            if job_id not in self._wanted:
                self.finish(job_id)

    def close(self, seconds: float) -> None:
        """Gives them so long to send the rest."""
        for job_id in list(self._wanted):
            self.finish(job_id)
        deadline = time.monotonic() + seconds
        while (self._processes or self._due) and time.monotonic() < deadline:
            time.sleep(0.05)
            self.tend()
        for job_id, process in self._processes.items():
            process.kill()
            process.wait()
            self._warn(job_id, f"wandb: unsent data is left in {mirror_folder(self._home, job_id)}")

    def _fail(self, job_id: str, cause: str) -> None:
        self._warn(job_id, f"wandb: {cause}; the job goes on")
        if job_id not in self._last_tries:
            delay = min(_FIRST_DELAY_SECONDS * 2 ** self._failures[job_id], _MAX_DELAY_SECONDS)
            self._due[job_id] = time.monotonic() + delay
            self._failures[job_id] += 1

    def _launch(self, job_id: str) -> subprocess.Popen[bytes]:
        working_folder, variables = json.loads(os.environ.get(_SURROUNDINGS, '[".", {}]'))
        job_folder, folder = self._home / "jobs" / job_id, mirror_folder(self._home, job_id)
        job_folder.stat()  # a deleted job must not get a folder again
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _LOG_NAME).open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-c", _ENTRY, job_folder, folder],
                env={"WANDB_ERROR_REPORTING": "false"} | dict(os.environ) | variables,
                cwd=working_folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _last_words(self, job_id: str) -> str:
        with suppress(OSError, IndexError):
            text = (mirror_folder(self._home, job_id) / _LOG_NAME).read_text(errors="replace")
            return text.strip().splitlines()[-1][:300]
        return "its process died"
