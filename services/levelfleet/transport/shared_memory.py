"""Frames that pass between neighbouring processes without being copied.

An actor records into an anonymous file in memory, and its unroll says where that is. The learner
maps it, and hands it back once nothing refers to it any more. The kernel frees such a file with
the last process that holds it, so no kill leaves one behind, and /dev/shm's size is no limit.
"""

import ctypes
import fcntl
import math
import mmap
import os
import secrets
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from levelfleet.transport.v1.unrolls_pb2 import SharedMemory

_SMALLEST_WORTH_SHARING = 64 * 1024
_BUFFERS_PER_SHARD = 4
"""One is being played, one queued, one learnt from, and one on its way back."""
# Linux's numbers. A Python that was built for old systems, as conda's is, has no names for them.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2


def _memory_file(name: str) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    if (descriptor := libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class _Buffer:
    def __init__(self, size: int) -> None:
        name = f"levelfleet-{secrets.token_hex(8)}"
        descriptor = _memory_file(name)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
        self.bytes = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        self.address = self.bytes.ctypes.data
        self.place = SharedMemory(pid=os.getpid(), descriptor=descriptor, name=name)


class Lender:
    """The actor's end, for one stream. Buffers are used again, as fresh pages cost the most."""

    def __init__(self, shards: int) -> None:
        self._most, self._free = _BUFFERS_PER_SHARD * shards, list[_Buffer]()
        self._lent: dict[str, _Buffer] = {}
        self._probe: _Buffer | None = None
        with suppress(OSError):  # a sandbox may have no such files
            self._probe = _Buffer(1)

    @property
    def probe(self) -> SharedMemory | None:
        """A learner that can open this one can open them all."""
        return self._probe.place if self._probe else None

    def allocate(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """As `np.empty`. All that one task asks for have one size."""
        if (size := math.prod(shape) * np.dtype(dtype).itemsize) < _SMALLEST_WORTH_SHARING:
            return np.empty(shape, dtype)
        buffer = self._free.pop() if self._free else _Buffer(size)
        self._lent[buffer.place.name] = buffer
        if len(self._lent) > self._most:  # an agent that keeps frames may keep the oldest
            del self._lent[next(iter(self._lent))]
        return buffer.bytes.view(dtype).reshape(shape)

    def place_of(self, array: np.ndarray) -> SharedMemory | None:
        """If it is the beginning of what `allocate` gave."""
        address = array.ctypes.data
        return next((b.place for b in self._lent.values() if b.address == address), None)

    def take_back(self, names: Iterable[str]) -> None:
        self._free += filter(None, (self._lent.pop(name, None) for name in names))


class Borrower:
    """The learner's end, for one stream."""

    def __init__(self, shards: int) -> None:
        self._most = _BUFFERS_PER_SHARD * shards
        self._maps: dict[str, mmap.mmap] = {}
        self._returned: deque[str] = deque()

    def borrow(self, place: SharedMemory, size: int) -> np.ndarray:
        """Read-only bytes, which are handed back when the last view of them goes."""
        self._maps[place.name] = memory = self._maps.pop(place.name, None) or _open(place)
        if len(self._maps) > self._most:
            del self._maps[next(iter(self._maps))]
        borrowed = np.frombuffer(memory, np.uint8, size)
        weakref.finalize(borrowed, self._returned.append, place.name)
        return borrowed

    def hand_back(self) -> list[str]:
        return [self._returned.popleft() for _ in range(len(self._returned))]


def can_open(place: SharedMemory) -> bool:
    with suppress(OSError, ValueError):
        return len(_open(place)) > 0
    return False


def _open(place: SharedMemory) -> mmap.mmap:
    path = Path(f"/proc/{place.pid}/fd/{place.descriptor}")
    # In another container or on another machine, those numbers mean some other file.
    if str(path.readlink()) != f"/memfd:{place.name} (deleted)" or "levelfleet-" not in place.name:
        raise ValueError("it names no memory that an actor has shared")
    with path.open("rb", buffering=0) as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
