"""Users' files as they were at one moment. As bytes, a snapshot is a zip file."""

import hashlib
import io
import json
import re
import sys
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

from levelfleet.code.names import CodeError
from levelfleet.core.errors import EXTRAS

MAX_BYTES = 100 * 10**6
RESERVED = sys.stdlib_module_names | {
    *chain(*EXTRAS.values()), "grpc", "gym", "gymnasium", "levelfleet", "numpy", "pydantic", "yaml",
}  # fmt: skip
"""Modules that a worker has imported already, and that no snapshot can replace."""
_MANIFEST = ".levelfleet.json"
_VERSION = 1
_UNREADABLE = (zipfile.BadZipFile, zlib.error, ValueError, LookupError, TypeError, RuntimeError)


class Snapshot:
    def __init__(self, files: Mapping[str, bytes], imports: Iterable[str] = ()) -> None:
        self.files = dict(sorted(files.items()))
        """By path, from the folder that goes on Python's path."""
        self.imports = tuple(dict.fromkeys(imports))
        """The modules that are imported before any work, as they may register envs."""

    @cached_property
    def hash(self) -> str:
        """Of the names and contents alone, so it is the same whichever zlib packed them."""
        listed = {path: hashlib.sha256(data).hexdigest() for path, data in self.files.items()}
        return hashlib.sha256(json.dumps([listed, self.imports]).encode()).hexdigest()

    @cached_property
    def modules(self) -> frozenset[str]:
        """The top-level names that it takes over."""
        return top_modules(self.files)

    @cached_property
    def has_breakpoint(self) -> bool:
        sources = (data for path, data in self.files.items() if path.endswith(".py"))
        return any(re.search(rb"(?m)^[^#\n]*\b(breakpoint|set_trace)\(", data) for data in sources)

    def holds(self, other: "Snapshot") -> bool:
        return other.files.items() <= self.files.items()

    @cached_property
    def archive(self) -> bytes:
        manifest = json.dumps({"format_version": _VERSION, "imports": self.imports}).encode()
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for path, data in (self.files | {_MANIFEST: manifest}).items():
                entry = zipfile.ZipInfo(path)  # with a fixed date
                entry.external_attr = (0o755 if data.startswith(b"#!") else 0o644) << 16
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED, 1)
        return buffer.getvalue()

    @classmethod
    def loads(cls, data: bytes, expected_hash: str | None = None) -> "Snapshot":
        """Runs none of it."""
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > 2 * MAX_BYTES:
                    raise ValueError("it is too large")
                files = {_checked(path): archive.read(path) for path in archive.namelist()}
            manifest = json.loads(files.pop(_MANIFEST))
            if manifest["format_version"] > _VERSION:
                raise ValueError("a later release made it; upgrade Levelfleet")
            snapshot = cls(files, map(str, manifest["imports"]))
        except _UNREADABLE as error:
            raise CodeError(f"cannot read the snapshot of its code: {error}") from None
        if expected_hash not in (None, snapshot.hash):
            raise CodeError("the snapshot of its code has been changed since it was taken")
        vars(snapshot)["archive"] = data
        return snapshot


def snapshot_in(policy_header: Mapping[str, Any]) -> Snapshot | None:
    code = policy_header.get("code")
    return Snapshot.loads(code["archive"], code["hash"]) if code else None


def top_modules(paths: Iterable[str]) -> frozenset[str]:
    sources = (path for path in paths if path.endswith((".py", ".so")))
    return frozenset(re.split("[./]", path)[0] for path in sources) - RESERVED


def _checked(path: str) -> str:
    if {"", ".", ".."} & set(path.split("/")):
        raise ValueError(f"it holds the path {path[:100]!r}")
    return path
