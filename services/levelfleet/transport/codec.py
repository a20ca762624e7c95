"""Unrolls to and from the wire."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import zstandard

from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.unroll import TIMERS, BadUnroll, Unroll
from levelfleet.transport.shared_memory import Borrower, Lender
from levelfleet.transport.v1 import unrolls_pb2

_DTYPES = ("bool", "uint8", "int32", "int64", "float32", "float64")
_MAX_ARRAYS = 64
_MAX_RANK = 8
_MAX_STATE_BYTES = 64 * 1024 * 1024
_MAX_RAW_BYTES = 256 * 1024 * 1024


def encode_unroll(
    unroll: Unroll, task: int, attempt: int, compress: bool = True, lender: Lender | None = None
) -> unrolls_pb2.Unroll:
    """Frames that lie in the lender's memory stay there."""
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
        remote_inference=unroll.remote_inference,
    )
    encode_arrays(unroll.arrays, message.arrays, compress, lender)
    message.timings["compress"] = time.thread_time() - began
    return message


def decode_unroll(
    message: unrolls_pb2.Unroll, max_bytes: int, borrower: Borrower | None = None
) -> Unroll:
    began = time.thread_time()
    if len(state := message.state) > _MAX_STATE_BYTES:
        raise BadUnroll("it has too large a shard state")
    arrays = decode_arrays(message.arrays, max_bytes, borrower)
    origin = message.shard, message.sequence, message.weight_version
    timings = {name: checked_seconds(message.timings.get(name, 0.0)) for name in TIMERS}
    timings["decompress"] = time.thread_time() - began
    seconds = checked_seconds(message.cpu_seconds)
    return Unroll(*origin, arrays, state, seconds, timings, message.remote_inference)


def encode_arrays(arrays: Arrays, into: Any, compress: bool, lender: Lender | None = None) -> None:
    for name, array in arrays.items():
        packed = into[name]
        packed.dtype = array.dtype.name
        packed.shape.extend(array.shape)
        if lender and name == "frames" and (place := lender.place_of(array)):
            packed.shared.CopyFrom(place)
        elif compress or array.nbytes > _MAX_RAW_BYTES:
            values = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            packed.zstd = zstandard.ZstdCompressor(level=1, write_checksum=True).compress(values)
        else:
            packed.raw = array.tobytes()


def decode_arrays(
    packed: Mapping[str, unrolls_pb2.Array], max_bytes: int, borrower: Borrower | None = None
) -> Arrays:
    """They are read-only. More than `max_bytes` are refused before any of them is unpacked."""
    if len(packed) > _MAX_ARRAYS:
        raise BadUnroll("it has too many arrays")
    sizes = {name: _size(name, array) for name, array in packed.items()}
    if sum(sizes.values()) > max_bytes:
        raise BadUnroll(f"it unpacks to {sum(sizes.values()):,} bytes; the limit is {max_bytes:,}")
    return {name: _unpack(name, array, sizes[name], borrower) for name, array in packed.items()}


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


def _unpack(
    name: str, packed: unrolls_pb2.Array, size: int, borrower: Borrower | None
) -> np.ndarray:
    try:
        if packed.HasField("shared") and borrower:
            return borrower.borrow(packed.shared, size).view(packed.dtype).reshape(packed.shape)
        if packed.HasField("raw"):
            return np.frombuffer(packed.raw, packed.dtype).reshape(packed.shape)
        # The decompressor allocates whatever size the frame claims.
        if zstandard.frame_content_size(data := packed.zstd) != size:
            raise ValueError("its size is not that of its shape")
        return np.frombuffer(zstandard.decompress(data), packed.dtype).reshape(packed.shape)
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        raise ActorGone from None
    except (zstandard.ZstdError, ValueError, OSError) as error:
        raise BadUnroll(f"{name[:40]!r} cannot be unpacked: {error}") from None


class ActorGone(Exception):
    """The memory that an unroll names has gone with its actor's stream."""
