"""Files that appear whole or not at all."""

import json
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from levelfleet.core.errors import BadInput
from levelfleet.core.layout import JOB_ID

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_writer(path: Path, *, mode: int = 0o666, durable: bool = True) -> Iterator[BinaryIO]:
    """Replaces `path` if the block ends without an error, and leaves it alone otherwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        _sync_folder(path.parent)


def write_atomically(path: Path, data: bytes, *, mode: int = 0o666, durable: bool = True) -> None:
    with atomic_writer(path, mode=mode, durable=durable) as file:
        file.write(data)


def write_json(path: Path, document: Any) -> None:
    write_atomically(path, (json.dumps(document, indent=2) + "\n").encode())


def user_path(written: str | os.PathLike[str]) -> Path:
    """Absolute. Unlike pathlib's own methods, it takes any unknown user and any loop of links."""
    return Path(os.path.realpath(os.path.expanduser(written)))  # noqa: PTH111


def output_path(out: str | os.PathLike[str], extensions: Sequence[str]) -> Path:
    """Where a user wants a file, checked before any work is done. No extension means a folder."""
    path = user_path(out)
    if path.suffix.lower() not in extensions or not os.fspath(out):
        known = ", ".join(extension or "or nothing, for a folder" for extension in extensions)
        raise BadInput(f"cannot tell a format from {os.fspath(out)[-200:]!r}; end it in {known}")
    if path.suffix and os.path.isdir(path):  # noqa: PTH112
        raise BadInput(f"cannot write {path}: it is a folder")
    existing = next(parent for parent in (*path.parents, path) if os.path.exists(parent))  # noqa: PTH110
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise BadInput(f"cannot write {path}: {existing} is not a folder that can be written in")
    refuse_to_replace_stored(path)
    return path


def unused_path(path: Path) -> Path:
    """For a name that Levelfleet chose: only a file that the user names may be replaced."""
    if os.path.lexists(path):
        raise BadInput(f"{path} exists; to replace it, name it as the output")
    return path


def refuse_to_replace_stored(path: Path) -> None:
    home = re.match(f"(.*)/jobs/{JOB_ID}/", str(path))
    if home and all(map(os.path.isfile, (str(path), f"{home[1]}/jobs.sqlite"))):
        raise BadInput(f"{path} belongs to a job in a home; write somewhere else")


@contextmanager
def output_writer(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    try:
        with atomic_writer(path, durable=durable) as file:
            yield file
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror or error}") from None


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
