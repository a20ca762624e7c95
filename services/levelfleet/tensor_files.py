"""Safetensors with a versioned JSON header and a checksum: policies, checkpoints, weights."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash
from safetensors import SafetensorError

from levelfleet.errors import BadInput

_HEADER_KEY = "levelfleet"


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

    def loads(self, data: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        try:
            arrays = safetensors.numpy.load(data)
            length = int.from_bytes(data[:8], "little")
            header = json.loads(json.loads(data[8 : 8 + length])["__metadata__"][_HEADER_KEY])
            name, version = header["format"], int(header["format_version"])
            checksum = header.pop("checksum")
        except (SafetensorError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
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
