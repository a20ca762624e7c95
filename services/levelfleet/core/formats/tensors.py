"""Safetensors with a versioned JSON header and a checksum: policies, checkpoints, weights."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash
from safetensors import SafetensorError

from levelfleet.core.errors import BadInput

Arrays = dict[str, np.ndarray]

_HEADER_KEY = "levelfleet"
_UNREADABLE = (SafetensorError, ValueError, KeyError, TypeError, OverflowError, RecursionError)


class DamagedFile(BadInput):
    """The bytes are cut short, altered, or not of the expected format at all."""


@dataclass(frozen=True)
class TensorFormat:
    name: str
    version: int

    def dumps(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> bytes:
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        header = header | {"format": self.name, "format_version": self.version}
        text = json.dumps(header | {"checksum": _checksum(header, arrays)}, sort_keys=True)
        return safetensors.numpy.save(arrays, {_HEADER_KEY: text})

    def is_format_of(self, data: bytes) -> bool:
        """By what its header claims. Nothing is checked."""
        with suppress(*_UNREADABLE):
            return _header_of(data)["format"] == self.name
        return False

    def loads(self, data: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        try:
            arrays = safetensors.numpy.load(data)
            header = _header_of(data)
            name, version = header["format"], int(header["format_version"])
            checksum = header.pop("checksum")
        except _UNREADABLE:
            raise DamagedFile(f"not a whole Levelfleet {self.name} file") from None
        if name != self.name:
            raise DamagedFile(f"a {name} file, not a {self.name} file")
        if version > self.version:
            raise BadInput(
                f"{self.name} format {version} is newer than this release reads "
                f"({self.version}); upgrade Levelfleet"
            )
        if checksum != _checksum(header, arrays):
            raise DamagedFile(f"a damaged {self.name} file: its checksum does not match")
        return header, arrays


def check_whole(data: bytes) -> None:
    """A file of any format and version."""
    try:
        header = _header_of(data)
        claimed = TensorFormat(header["format"], int(header["format_version"]))
    except _UNREADABLE:
        raise DamagedFile("not a whole Levelfleet file") from None
    claimed.loads(data)


def _header_of(data: bytes) -> Any:
    length = int.from_bytes(data[:8], "little")
    return json.loads(json.loads(data[8 : 8 + length])["__metadata__"][_HEADER_KEY])


def _checksum(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_128(json.dumps(header, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(f"{name}{arrays[name].dtype.str}{arrays[name].shape}".encode())
        digest.update(arrays[name].reshape(-1).view(np.uint8))  # type: ignore[arg-type]
    return digest.hexdigest()


def prefixed(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Undoes `prefixed`."""
    start = f"{prefix}/"
    return {name[len(start) :]: a for name, a in arrays.items() if name.startswith(start)}
