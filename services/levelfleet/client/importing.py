"""Reads a download, to send it to a home."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from levelfleet.client.downloading import receipts_in
from levelfleet.client.job_folder import JobFolder
from levelfleet.core import layout
from levelfleet.core.errors import BadInput
from levelfleet.core.files import PARTIAL_SUFFIX
from levelfleet.store.home import PathLike
from levelfleet.transport.rpc import CHUNK_BYTES
from levelfleet.transport.v1 import jobs_pb2 as pb

# A later download removes some of these, and a user may remove the others to save room.
_DISPENSABLE = {
    *layout.SCORES_NAMES, "checkpoints", "milestones", layout.REWOUND_FOLDER, layout.UNTRUSTED_NAME,
    layout.TENSORBOARD_FOLDER, layout.VIDEOS_FOLDER,
}  # fmt: skip


class File(NamedTuple):
    job_id: str
    name: str
    path: Path


def files_to_import(folder: PathLike) -> list[File]:
    """Those of a job and of its pipeline's jobs, as they were downloaded."""
    if not os.path.isdir(os.path.expanduser(folder)):  # noqa: PTH111, PTH112 (they never raise)
        raise BadInput(f"{os.fspath(folder)[-200:]} is no folder; give one that `download` wrote")
    members = [job := JobFolder(folder)]
    for child in (job.member(each.id) for each in job.status().jobs):
        members += [child, *(child.member(each.id) for each in child.status().jobs)]
    try:
        return [file for member in members for file in _files_of(member)]
    except OSError as error:
        raise BadInput(f"cannot read {error.filename}: {error.strerror}") from None


def _files_of(job: JobFolder) -> Iterator[File]:
    if not (job.path / layout.STATUS_NAME).exists():
        raise BadInput(
            f"{job.path} has no {layout.STATUS_NAME}; make a folder with `levelfleet download`, "
            "which needs no cluster"
        )
    status = job.status()
    digests: dict[str, set[str]] = {}
    for _, name, digest in receipts_in(job.path):
        digests.setdefault(name, set()).add(digest)
    # Without receipts, as from the first release or in a home, all that is there is the job's.
    names = digests or _all_files(job.path, {child.id for child in status.jobs})
    for name in sorted({layout.STATUS_NAME, *names}):
        path = job.path / name
        if os.path.realpath(path) != str(path) or not path.is_relative_to(job.path):
            raise BadInput(f"{path} is a link, or lies outside the folder; copy the file itself")
        if not path.exists() and not _DISPENSABLE.isdisjoint(PurePath(name).parts):
            continue
        if not path.is_file():
            raise BadInput(f"{path} is missing, or is no plain file")
        if digests and _digest(path) not in digests.get(name, ()):
            raise BadInput(f"{path} has changed since it was downloaded; download it again")
        yield File(status.id, name, path)


def _all_files(folder: Path, skipped: set[str]) -> Iterator[str]:
    """With links to folders, which it does not follow."""
    for entry in folder.iterdir():
        if entry.name in skipped or entry.name.endswith(PARTIAL_SUFFIX):
            continue
        if entry.is_dir() and not entry.is_symlink():
            yield from (f"{entry.name}/{name}" for name in _all_files(entry, set()))
        else:
            yield entry.name


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for chunk in _chunks_of(path):
        digest.update(chunk)
    return digest.hexdigest()


def _chunks_of(path: Path) -> Iterator[bytes]:
    """At least one."""
    with path.open("rb") as file:
        yield file.read(CHUNK_BYTES)
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")


def parts_of(files: list[File]) -> Iterator[pb.ImportPart]:
    for job_id, name, path in files:
        for data in _chunks_of(path):
            yield pb.ImportPart(job_id=job_id, path=name, data=data)
