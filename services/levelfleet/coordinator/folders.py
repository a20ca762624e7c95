"""The files of a job and of its tasks. A path is made only of ids and numbers."""

import errno
import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from levelfleet.coordinator.reserve import RESERVE_BYTES
from levelfleet.files import PARTIAL_SUFFIX, atomic_writer, write_atomically
from levelfleet.reports import TaskFiles
from levelfleet.spec import JobSpec

LEVELS_FOLDER = "levels"
POLICY_NAME = "policy.safetensors"
SOLUTION_NAME = "solution.json"
_KEPT_CHECKPOINTS = 2
_MAX_ROW_BYTES = 2000


def job_files(folder: Path) -> list[str]:
    """What can be downloaded from a job's folder."""
    return sorted(
        str(Path(parent, name).relative_to(folder))
        for parent, _, names in os.walk(folder)
        for name in names
        if not name.endswith(PARTIAL_SUFFIX)
    )


def task_folder_name(level: int | None) -> str:
    """Relative to the job's folder; empty, or ending in a slash."""
    return "" if level is None else f"{LEVELS_FOLDER}/{level}/"


class TaskFolder:
    def __init__(self, job_folder: Path, level: int | None) -> None:
        self._job_folder = job_folder
        self._path = job_folder / task_folder_name(level)
        self._metrics = self._path / "metrics.jsonl"
        self._policy, self._solution = self._path / POLICY_NAME, self._path / SOLUTION_NAME
        self.initial_policy = self._path / "initial.safetensors"

    def solution(self) -> bytes:
        with suppress(OSError):
            return self._solution.read_bytes()
        return b""

    def start_from(self, source: "TaskFolder") -> None:
        _share(source._policy, self.initial_policy)

    def copy_from(self, source: "TaskFolder") -> None:
        for name in job_files(source._path):
            # The metrics are the one file that changes in place.
            _share(source._path / name, self._path / name, link=name != self._metrics.name)

    def begin_robustifying(self) -> None:
        """Makes the distilled policy the initial one, and removes the search's checkpoints."""
        if not self.initial_policy.exists():
            shutil.rmtree(self._path / "checkpoints", ignore_errors=True)
            self.start_from(self)

    def checkpoint(self, steps: int) -> Path:
        return self._path / "checkpoints" / f"step-{steps:012}.safetensors"

    def checkpoint_steps(self) -> list[int]:
        """Newest first."""
        names = (path.stem[5:] for path in self._path.glob("checkpoints/step-*.safetensors"))
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def save(self, spec: JobSpec, steps: int, files: TaskFiles) -> None:
        checkpoint, policy, solution = files
        # Files never take the space that the store needs to record why a job failed.
        if shutil.disk_usage(self._job_folder).free < (
            len(checkpoint) + 2 * len(policy) + RESERVE_BYTES
        ):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if checkpoint:
            write_atomically(self.checkpoint(steps), checkpoint)
        for path, data in ((self._policy, policy), (self._solution, solution)):
            if data:
                write_atomically(path, data)
        update = spec.algorithm.steps_per_update
        if policy and spec.passes_milestone(steps - update, steps):
            write_atomically(self._path / "milestones" / self.checkpoint(steps).name, policy)
        self.prune(spec, keep=_KEPT_CHECKPOINTS)

    def prune(self, spec: JobSpec, keep: int) -> None:
        """Keeps the newest `keep` checkpoints, and those of milestones."""
        for steps in self.checkpoint_steps()[keep:]:
            if not spec.passes_milestone(steps - spec.algorithm.steps_per_update, steps):
                self.checkpoint(steps).unlink()

    def append_metrics(self, rows: Iterable[dict[str, float]]) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        with self._metrics.open("a") as file:
            for row in rows:
                tidy = {name: int(v) if v == int(v) else v for name, v in sorted(row.items())}
                file.write(json.dumps({"steps": tidy["steps"]} | tidy) + "\n")

    def newest_metrics(self, count: int) -> list[dict[str, float]]:
        with suppress(FileNotFoundError), self._metrics.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - count * _MAX_ROW_BYTES, 0))
            return [json.loads(line) for line in file if _steps_of(line)][-count:]
        return []

    def rewind(self, steps: int) -> None:
        """Forgets what came after `steps`, so that no step or episode is on record twice."""
        for later in (stored for stored in self.checkpoint_steps() if stored > steps):
            self.checkpoint(later).rename(self.checkpoint(later).with_suffix(".damaged"))
        for partial in (*self._path.glob(".*"), *self._path.glob("checkpoints/.*")):
            if partial.name.endswith(PARTIAL_SUFFIX):
                partial.unlink(missing_ok=True)
        if not self._metrics.exists():
            return
        with self._metrics.open("rb") as old, atomic_writer(self._metrics) as new:
            last = 0
            for line in old:
                if last < (row_steps := _steps_of(line)) <= steps:
                    last = row_steps
                    new.write(line)


def _share(source: Path, target: Path, link: bool = True) -> None:
    """Files are replaced and never rewritten, so two folders can hold one file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    with suppress(OSError):
        if link:
            return os.link(source, target)
    shutil.copyfile(source, target)


def _steps_of(line: bytes) -> int:
    """0 for a line that a crash cut short."""
    try:
        return json.loads(line)["steps"] if line.endswith(b"\n") else 0
    except (ValueError, KeyError, TypeError):
        return 0
