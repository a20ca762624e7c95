"""The files of a job and of its tasks."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from levelfleet.core.files import PARTIAL_SUFFIX, write_atomically
from levelfleet.core.formats.metrics import MetricsFile, Row
from levelfleet.core.formats.policy import CHECKPOINT_FORMAT, EXPERIENCE_FORMAT, SEARCH_FORMAT
from levelfleet.core.formats.tensors import DamagedFile
from levelfleet.core.layout import (
    EXPERIENCE_FOLDER,
    METRICS_NAME,
    POLICY_NAME,
    REWOUND_FOLDER,
    SCORES_NAMES,
    SOLUTION_NAME,
    TENSORBOARD_FOLDER,
    VIDEOS_FOLDER,
    experience_name,
    task_folder_name,
)
from levelfleet.core.records import TaskFiles
from levelfleet.exporting.metric_names import tagged
from levelfleet.exporting.tensorboard import Events
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.disk import check_room

_KEPT_CHECKPOINTS = 2
_PRUNED = ".pruned"


def files_in(folder: Path) -> list[str]:
    """What can be downloaded from a job's folder."""
    return sorted(
        str(Path(parent, name).relative_to(folder))
        for parent, _, names in os.walk(folder)
        for name in names
        if not name.endswith(PARTIAL_SUFFIX)
    )


def file_in(folder: Path, path: str) -> Path | None:
    """None unless it is a file inside the folder."""
    with suppress(OSError, ValueError):
        found = (folder / path).resolve()
        if found.is_relative_to(folder.resolve()) and found.is_file():
            return found
    return None


class TaskFolder:
    def __init__(self, job_folder: Path, level: int | None) -> None:
        self._job_folder = job_folder
        self._path = job_folder / task_folder_name(level)
        self.metrics = MetricsFile(self._path)
        self._events = Events(self._path / TENSORBOARD_FOLDER)
        self.policy, self._solution = self._path / POLICY_NAME, self._path / SOLUTION_NAME
        self.initial_policy = self._path / "initial.safetensors"

    def solution(self) -> bytes:
        with suppress(OSError):
            return self._solution.read_bytes()
        return b""

    def start_from(self, source: "TaskFolder") -> None:
        share(source.policy, self.initial_policy)

    def copy_from(self, source: "TaskFolder") -> None:
        for name in files_in(source._path):
            changes_in_place = name.startswith((METRICS_NAME, TENSORBOARD_FOLDER))
            share(source._path / name, self._path / name, link=not changes_in_place)

    def copy_until(self, source: "TaskFolder", steps: int, with_experience: bool) -> None:
        """The checkpoints, kept policies, videos and metrics that the source had at a step."""
        paths = [path for path, step in source._files_by_step() if step <= steps]
        paths += source._path.glob(f"{EXPERIENCE_FOLDER}/part-*") if with_experience else ()
        paths += source._path.glob(source.initial_policy.name)
        growing = [
            *source._path.glob(METRICS_NAME),
            *source._path.glob(f"{TENSORBOARD_FOLDER}/*.*"),
        ]
        check_room(source._path, sum(path.stat().st_size for path in growing))
        for path in paths + growing:
            share(path, self._path / path.relative_to(source._path), link=path not in growing)
        self.rewind(steps)

    def begin_robustifying(self) -> None:
        """Makes the distilled policy the initial one, and removes the search's checkpoints."""
        if not self.initial_policy.exists():
            shutil.rmtree(self._path / "checkpoints", ignore_errors=True)
            self.start_from(self)

    def checkpoint(self, steps: int) -> Path:
        return self._path / "checkpoints" / f"step-{steps:012}.safetensors"

    def checkpoint_steps(self) -> list[int]:
        """Newest first."""
        return _steps_in(self._path / "checkpoints")

    def has_whole_checkpoint(self) -> bool:
        for steps in self.checkpoint_steps():
            data = self.checkpoint(steps).read_bytes()
            kind = SEARCH_FORMAT if SEARCH_FORMAT.is_format_of(data) else CHECKPOINT_FORMAT
            with suppress(DamagedFile):
                kind.loads(data)
                return True
        return False

    def kept_policy(self, steps: int) -> Path:
        return self._path / "milestones" / self.checkpoint(steps).name

    def kept_policy_steps(self) -> list[int]:
        return _steps_in(self._path / "milestones")

    def save(self, spec: TrainingSpec, steps: int, files: TaskFiles) -> None:
        checkpoint, policy, solution = files[:3]
        check_room(self._job_folder, len(checkpoint) + 2 * len(policy))
        if checkpoint:
            write_atomically(self.checkpoint(steps), checkpoint)
        for path, data in ((self.policy, policy), (self._solution, solution)):
            if data:
                write_atomically(path, data)
        if policy and spec.is_milestone(steps):
            share(self.policy, self.kept_policy(steps))
        self.prune(spec, keep=_KEPT_CHECKPOINTS)

    def save_experience(self, number: int, data: bytes) -> None:
        """It may take half of the free space. The last stop's is no use beside a new checkpoint."""
        if not number:
            self.drop_experience()
        saved = sum(path.stat().st_size for path in self.experience())
        try:
            check_room(self._job_folder, saved + 2 * len(data))
            write_atomically(self._path / experience_name(number), data)
        except OSError:
            self.drop_experience()
            raise

    def attempt_of_experience(self) -> int:
        """The one that saved it, or 0. A copy of the task must number its own from there on."""
        with suppress(FileNotFoundError, DamagedFile):
            data = (self._path / experience_name(0)).read_bytes()
            return int(EXPERIENCE_FORMAT.loads(data)[0]["attempt"])
        return 0

    def drop_experience(self) -> None:
        shutil.rmtree(self._path / EXPERIENCE_FOLDER, ignore_errors=True)

    def prune(self, spec: TrainingSpec, keep: int) -> None:
        """Keeps the newest `keep` checkpoints, and those of milestones."""
        for steps in self.checkpoint_steps()[keep:]:
            if not spec.is_milestone(steps):
                self.checkpoint(steps).unlink()

    def experience(self) -> list[Path]:
        return list(self._path.glob(f"{EXPERIENCE_FOLDER}/*"))

    def remove_checkpoints(self, paths: Sequence[Path], last: int) -> None:
        """A mark in place of the `last` one keeps a resume from going back to an older one."""
        newest = self.checkpoint(last)
        for path in sorted(paths, key=lambda path: path == newest):  # others make room for the mark
            if path == newest:
                path.with_suffix(_PRUNED).touch()
            path.unlink()

    def pruned_steps(self) -> list[int]:
        return _steps_in(self._path / "checkpoints", _PRUNED)

    def is_pruned(self, steps: int) -> bool:
        return steps in self.pruned_steps() and not self.checkpoint(steps).exists()

    def append_metrics(self, rows: Sequence[Row]) -> None:
        check_room(self._job_folder, 0)  # a report that is half written would be written again
        self.metrics.append(rows)
        if "seconds" in (rows[0] if rows else ()):  # a search's rows hold too little for a run
            self._events.append((row["steps"], row["time"], tagged(row)) for row in rows)

    def files_beyond(self, steps: int) -> list[Path]:
        """The checkpoints, kept policies and videos of later steps."""
        return [path for path, step in self._files_by_step() if step > steps]

    def _files_by_step(self) -> list[tuple[Path, int]]:
        folders = ("checkpoints", "milestones", VIDEOS_FOLDER)
        paths = (path for folder in folders for path in self._path.glob(f"{folder}/*step-*"))
        return [(path, _step_of(path) or 0) for path in paths]

    def set_aside(self, steps: int, attempt: int) -> Path:
        """Keeps what going back to `steps` would lose. Returns where, within the job's folder."""
        aside = self._path / REWOUND_FOLDER / f"before-attempt-{attempt}"
        for name in (POLICY_NAME, SOLUTION_NAME, METRICS_NAME, *SCORES_NAMES):
            if (self._path / name).exists() and not (aside / name).exists():
                share(self._path / name, aside / name, link=name != METRICS_NAME)
        for path in self.files_beyond(steps):
            share(path, aside / path.relative_to(self._path))
            path.unlink()
        return aside.relative_to(self._job_folder)

    def rewind(self, steps: int) -> None:
        """Forgets what came after `steps`, so that no step or episode is on record twice."""
        for partial in (*self._path.glob(".*"), *self._path.glob("checkpoints/.*")):
            if partial.name.endswith(PARTIAL_SUFFIX):
                partial.unlink(missing_ok=True)
        self.metrics.rewind(steps)
        self._events.rewind(steps)


def share(source: Path, target: Path, link: bool = True) -> None:
    """Files are replaced and never rewritten, so two folders can hold one file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")
    partial.unlink(missing_ok=True)
    with suppress(OSError):
        if link:
            os.link(source, partial)
    if not partial.exists():
        shutil.copyfile(source, partial)
    partial.replace(target)
    partial.unlink(missing_ok=True)  # it stays if the two were one file already


def _steps_in(folder: Path, suffix: str = ".safetensors") -> list[int]:
    found = map(_step_of, folder.glob(f"step-*{suffix}"))
    return sorted((steps for steps in found if steps is not None), reverse=True)


def _step_of(path: Path) -> int | None:
    digits = path.stem.rpartition("step-")[2]
    return int(digits) if digits.isdecimal() else None
