"""What a job keeps of its code: the snapshot, and where that stood in git."""

import hashlib
import os
import subprocess
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from levelfleet.code.ignoring import repository_of
from levelfleet.code.snapshot import Snapshot

_MOST_COMPARED = 1000


@dataclass(frozen=True, eq=False)
class CodeRecord:
    snapshot: Snapshot
    commit: str | None = None
    diff: bytes = b""

    @cached_property
    def upload(self) -> bytes:
        from levelfleet.core.formats.code import dump_code  # a plain spec needs no NumPy

        return dump_code(self.snapshot.archive, self.diff)

    @cached_property
    def upload_name(self) -> str:
        return f"upload:{hashlib.sha256(self.upload).hexdigest()}"


def git_state(folder: Path, files: Collection[Path]) -> tuple[str | None, bytes]:
    """The commit, and how these files differ from it. Others stay out, as they may be secret."""
    with suppress(OSError, subprocess.SubprocessError):  # no git, or no commit yet
        real = [file.resolve() for file in files]
        if top := repository_of(real[0].parent if real else folder):
            commit = _git(top, "rev-parse", "HEAD").decode().strip()
            ours = {os.fsencode(f.relative_to(top)) for f in real if f.is_relative_to(top)}
            tracked = set(_git(top, "ls-files", "-z").split(b"\0"))
            notes = b"".join(b"Not in git: %s\n" % path for path in sorted(ours - tracked))
            differing = _git(top, "diff", "HEAD", "--name-only", "--no-renames", "-z").split(b"\0")
            changed = sorted(ours.intersection(differing))[:_MOST_COMPARED]
            plain = ("--no-ext-diff", "--no-color", "--src-prefix=a/", "--dst-prefix=b/")
            diff = _git(top, "diff", "HEAD", *plain, "--", *changed) if changed else b""
            return commit, notes + diff
    return None, b""


def _git(top: Path, *arguments: str | bytes) -> bytes:
    command = ["git", "--literal-pathspecs", "--no-optional-locks", *arguments]
    return subprocess.run(command, cwd=top, capture_output=True, check=True, timeout=60).stdout
