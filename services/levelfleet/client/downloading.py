"""Copies a job's files out. A download replaces only what a download of the same job put there."""

import hashlib
import json
import os
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from levelfleet.core.errors import BadInput, ClusterError
from levelfleet.core.files import output_path, output_writer, refuse_to_replace_stored, user_path
from levelfleet.core.formats.tensors import DamagedFile, check_whole
from levelfleet.core.layout import (
    INPUTS_FOLDER,
    JOB_ID,
    POLICY_NAME,
    RECEIPTS_NAME,
    SPEC_NAME,
    STATUS_NAME,
    task_folder_name,
)
from levelfleet.exporting.policy_file import write_policy
from levelfleet.jobs.files import JobFiles
from levelfleet.store.home import PathLike
from levelfleet.transport.status import dump_status
from levelfleet.transport.v1 import jobs_pb2

_TENSORS = ".safetensors"


class Downloadable(JobFiles):
    @abstractmethod
    def _message(self) -> jobs_pb2.Job:
        """Its status, as the coordinator sends it."""

    def download(
        self, out: PathLike | None = None, *, level: int | None = None, checkpoints: bool = False
    ) -> list[Path]:
        """Copies the job's files, or one level's, into the folder `out`. The job may be running.

        If `out` ends in .safetensors, copies just the policy to that file.
        """
        if (path := user_path(out := out or self.id)).suffix == _TENSORS:
            target = output_path(out, (_TENSORS,))
            if (name := task_folder_name(level) + POLICY_NAME) not in self.files():
                hint = "; for an experts job, name a level" if level is None else " for that level"
                raise BadInput(f"job {self.id} has no policy yet{hint}")
            write_policy(target, self.read(name), f"job {self.id}")
            return [target]
        damaged: list[str] = []
        try:
            copies = list(_download_folder(self, path, level, checkpoints, damaged))
        except OSError as error:
            raise BadInput(f"cannot write in {path}: {error.strerror}") from None
        if damaged:
            raise DamagedFile("\n".join([*damaged, f"all else was copied to {path}"]))
        return copies


def _download_folder(
    job: Downloadable,
    folder: Path,
    level: int | None,
    checkpoints: bool,
    damaged: list[str],
    siblings: Sequence[str] = (),
) -> Iterator[Path]:
    """With `checkpoints` comes all that a resume needs, but for inputs from the `siblings`."""
    message, prefix = job._message(), task_folder_name(level)
    skipped = {RECEIPTS_NAME, *(siblings if checkpoints else (INPUTS_FOLDER, "checkpoints"))}
    listed = [name for name in job.files() if name.startswith(prefix)]
    if not listed:
        raise BadInput(f"job {job.id} has no files for level {level}")
    if any(PurePath(name).is_absolute() or ".." in PurePath(name).parts for name in listed):
        raise ClusterError("the coordinator listed a path outside the job's folder")
    children = [child.id for child in message.jobs] if level is None else []
    if not all(re.fullmatch(JOB_ID, child) for child in children):
        raise ClusterError("the coordinator listed a job whose id is no folder's name")
    names = {name for name in listed if skipped.isdisjoint(PurePath(name).parts)}
    names |= {STATUS_NAME} if level is None else set()  # so that a report can be made of the copy

    copy = _Copy(folder, message.id)
    copy.check_free(names)
    for name in sorted(names):
        try:
            data = dump_status(message) if name == STATUS_NAME else job.read(name)
            if name.endswith(_TENSORS):
                check_whole(data)
        except DamagedFile as error:
            damaged.append(f"{name} of job {job.id} is {error}")
        except BadInput:
            if name in job.files():  # else it was a checkpoint, pruned since it was listed
                raise
        else:
            yield copy.write(name, data)
    copy.remove_outdated(prefix, names)
    for child in children:
        member = job.member(child)
        yield from _download_folder(member, folder / child, None, checkpoints, damaged, children)


def receipts_in(folder: Path) -> Iterator[tuple[str, str, str]]:
    """For each file that was downloaded into it: the job, the name and the SHA-256."""
    path = folder / RECEIPTS_NAME
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, TypeError):  # a full disk cut it short
            owner, name, digest = map(str, json.loads(line))
            yield owner, name, digest


class _Copy:
    """A folder, and its receipts."""

    def __init__(self, folder: Path, job_id: str) -> None:
        self._folder, self._job_id = folder, job_id
        self._receipts_file = folder / RECEIPTS_NAME
        self._receipts: set[tuple[str, str]] = set()
        for owner, name, digest in receipts_in(folder):
            if owner != job_id:
                raise BadInput(f"{folder} holds job {owner}; choose another folder for {job_id}")
            self._receipts.add((name, digest))

    def check_free(self, names: set[str]) -> None:
        refuse_to_replace_stored(self._folder / SPEC_NAME)
        # Whatever has a spec is some job's folder, even if none of its files is in the way.
        for name in (SPEC_NAME, *sorted(names)):
            if os.path.lexists(self._folder / name) and not self._is_ours(name):
                raise BadInput(
                    f"{self._folder / name} is not as a download of job {self._job_id} left it; "
                    "move it, or choose another folder"
                )

    def write(self, name: str, data: bytes) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        if (receipt := (name, hashlib.sha256(data).hexdigest())) not in self._receipts:
            with self._receipts_file.open("a") as file:
                file.write(f"\n{json.dumps([self._job_id, *receipt])}")
        with output_writer(self._folder / name, durable=False) as output:
            output.write(data)
        return self._folder / name

    def remove_outdated(self, prefix: str, current: set[str]) -> None:
        """Results that the job has withdrawn. Weights stay, as these may be the last copies."""
        for name in {name for name, _ in self._receipts} - current:
            if name.startswith(prefix) and not name.endswith(_TENSORS) and self._is_ours(name):
                (self._folder / name).unlink()

    def _is_ours(self, name: str) -> bool:
        with suppress(OSError):
            digest = hashlib.sha256((self._folder / name).read_bytes()).hexdigest()
            return (name, digest) in self._receipts
        return False
