"""The file in which a client uploads a snapshot's archive and its diff."""

import numpy as np

from levelfleet.core.formats.tensors import TensorFormat

CODE_FORMAT = TensorFormat("code", 1)
_PARTS = ("archive", "diff")


def dump_code(*parts: bytes) -> bytes:
    arrays = (np.frombuffer(part, np.uint8) for part in parts)
    return CODE_FORMAT.dumps({}, dict(zip(_PARTS, arrays, strict=True)))


def load_code(data: bytes) -> list[bytes]:
    arrays = CODE_FORMAT.loads(data)[1]
    return [arrays[name].tobytes() if name in arrays else b"" for name in _PARTS]
