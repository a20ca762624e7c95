"""Frames that an agent keeps, each compressed by itself."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import zstandard


def compressed(frames: Iterable[np.ndarray]) -> list[bytes]:
    compress = zstandard.ZstdCompressor(level=1).compress
    # The compressor's own result keeps the memory of its worst case.
    return [bytes(memoryview(compress(frame.tobytes()))) for frame in frames]


def decompressed(packed: list[bytes]) -> bytearray:
    """End to end. It takes one call, or threads would take turns at the GIL for each frame."""
    frames: Any = zstandard.ZstdDecompressor().multi_decompress_to_buffer([*packed])
    return bytearray().join(frames)


def joined(packed: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """As arrays for a file: all their bytes, and the edges between them."""
    return np.frombuffer(b"".join(packed), np.uint8), np.cumsum([0, *map(len, packed)])


def parted(data: np.ndarray, edges: np.ndarray) -> list[bytes]:
    """Undoes `joined`."""
    return [data[begin:end].tobytes() for begin, end in pairwise(edges.tolist())]
