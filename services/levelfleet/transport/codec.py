"""Unrolls to and from the wire."""

import math
import time

import numpy as np
import zstandard

from levelfleet.transport.v1 import unrolls_pb2
from levelfleet.unroll import PHASES, BadUnroll, Unroll

_DTYPES = ("bool", "uint8", "int32", "int64", "float32", "float64")
_MAX_ARRAYS = 64
_MAX_RANK = 8
_MAX_STATE_BYTES = 64 * 1024 * 1024


def encode_unroll(unroll: Unroll, task: int, attempt: int) -> unrolls_pb2.Unroll:
    began = time.thread_time()
    message = unrolls_pb2.Unroll(
        task=task,
        attempt=attempt,
        shard=unroll.shard,
        sequence=unroll.sequence,
        weight_version=unroll.version,
        state=unroll.state,
        cpu_seconds=unroll.cpu_seconds,
        timings=unroll.timings,
    )
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    for name, array in unroll.arrays.items():
        packed = message.arrays[name]
        packed.dtype = array.dtype.name
        packed.shape.extend(array.shape)
        packed.zstd = compressor.compress(
            np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        )
    message.timings["compress"] = time.thread_time() - began
    return message


def decode_unroll(message: unrolls_pb2.Unroll, max_bytes: int) -> Unroll:
    """Refuses an unroll that would unpack to more than `max_bytes`, before unpacking any of it."""
    began = time.thread_time()
    if len(message.arrays) > _MAX_ARRAYS or len(message.state) > _MAX_STATE_BYTES:
        raise BadUnroll("it has too many arrays, or too large a shard state")
    sizes = {name: _size(name, packed) for name, packed in message.arrays.items()}
    if sum(sizes.values()) > max_bytes:
        raise BadUnroll(f"it unpacks to {sum(sizes.values()):,} bytes; the limit is {max_bytes:,}")
    arrays = {name: _unpack(name, packed, sizes[name]) for name, packed in message.arrays.items()}
    origin = message.shard, message.sequence, message.weight_version
    timings = {name: checked_seconds(message.timings.get(name, 0.0)) for name in PHASES}
    timings["decompress"] = time.thread_time() - began
    return Unroll(*origin, arrays, message.state, checked_seconds(message.cpu_seconds), timings)


def checked_seconds(seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise BadUnroll(f"it cannot have taken {seconds} CPU seconds")
    return seconds


def _size(name: str, packed: unrolls_pb2.Array) -> int:
    if packed.dtype not in _DTYPES:
        raise BadUnroll(f"{name[:40]!r} has the unknown dtype {packed.dtype[:40]!r}")
    if len(packed.shape) > _MAX_RANK or any(length < 0 for length in packed.shape):
        raise BadUnroll(f"{name[:40]!r} has an impossible shape")
    return math.prod(packed.shape) * np.dtype(packed.dtype).itemsize


def _unpack(name: str, packed: unrolls_pb2.Array, size: int) -> np.ndarray:
    data = packed.zstd
    try:
        # The decompressor allocates whatever size the frame claims.
        if zstandard.frame_content_size(data) != size:
            raise ValueError("its size is not that of its shape")
        return np.frombuffer(zstandard.decompress(data), packed.dtype).reshape(packed.shape)
    except (zstandard.ZstdError, ValueError) as error:
        raise BadUnroll(f"{name[:40]!r} cannot be unpacked: {error}") from None
