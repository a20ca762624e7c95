"""The newest weights of one attempt, in Redis or in a file.

A value is the version as eight bytes, then the weights, so the two change together. Grants tell
actors when to look, which makes pub/sub, and its lost messages, unnecessary.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from levelfleet.core.errors import TaskError
from levelfleet.core.files import write_atomically
from levelfleet.core.formats.tensors import Arrays, TensorFormat

UNREACHABLE = (redis.RedisError, OSError)
ABSENT = -1

_FORMAT = TensorFormat("weights", 1)
_VERSION_BYTES = 8
# Redis refuses a string of over 512 MiB, and can be set to refuse any of over 1 MiB.
_PIECE_BYTES = 1024 * 1024
_CHECK_SECONDS = 1.0
# A learner that died leaves its key behind; a live one writes an expired key again.
_EXPIRY_SECONDS = 3600


class WeightSlot(ABC):
    name: str

    def version(self) -> int:
        return _version_of(self.read(_VERSION_BYTES))

    def get(self) -> tuple[int, Arrays]:
        value = self.read()
        return _version_of(value), _FORMAT.loads(value[_VERSION_BYTES:])[1] if value else {}

    def put(self, version: int, weights: Arrays) -> None:
        self.write(version.to_bytes(_VERSION_BYTES, "big") + _FORMAT.dumps({}, weights))

    @abstractmethod
    def delete(self) -> None: ...

    @abstractmethod
    def read(self, length: int | None = None) -> bytes: ...

    @abstractmethod
    def write(self, value: bytes) -> None: ...


class _RedisSlot(WeightSlot):
    """A list of the value's pieces. It is filled under another name, and then renamed."""

    name = "Redis"

    def __init__(self, url: str, key: str) -> None:
        self._redis, self._key = connect_redis(url), f"levelfleet:weights:{key}"
        self._draft = f"{self._key}:draft"

    def delete(self) -> None:
        self._redis.delete(self._key, self._draft)

    def read(self, length: int | None = None) -> bytes:
        last = 0 if length and length <= _VERSION_BYTES else -1
        pieces: Any = self._redis.lrange(self._key, 0, last)
        return b"".join(pieces)[:length]

    def write(self, value: bytes) -> None:
        view, filling = memoryview(value), self._redis.pipeline(transaction=False)
        filling.delete(self._draft)
        filling.rpush(self._draft, view[:_VERSION_BYTES])
        filling.expire(self._draft, _EXPIRY_SECONDS)
        for begin in range(_VERSION_BYTES, len(value), _PIECE_BYTES):
            filling.rpush(self._draft, view[begin : begin + _PIECE_BYTES])
        # Its own errors would quote a whole piece.
        for reply in filling.execute(raise_on_error=False):
            if isinstance(reply, Exception):
                raise reply
        self._redis.rename(self._draft, self._key)


class _FileSlot(WeightSlot):
    name = "the weights folder"

    def __init__(self, url: str, key: str) -> None:
        self._path = Path(unquote(urlsplit(url).path)) / key

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    def read(self, length: int | None = None) -> bytes:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            return file.read(length or -1)
        return b""

    def write(self, value: bytes) -> None:
        write_atomically(self._path, value, durable=False)


def open_slot(url: str, key: str) -> WeightSlot:
    return _FileSlot(url, key) if url.startswith("file:") else _RedisSlot(url, key)


@lru_cache(maxsize=4)
def connect_redis(url: str) -> redis.Redis:
    # One retry gets past a connection that a restart has closed; callers wait out the rest.
    retry = Retry(NoBackoff(), 1)
    return redis.Redis.from_url(url, retry=retry, socket_timeout=10, socket_connect_timeout=3)


def _version_of(value: bytes) -> int:
    return int.from_bytes(value[:_VERSION_BYTES], "big") if value else ABSENT


class WeightPublisher:
    """Keeps a slot filled with the newest weights, through any loss of Redis or its data."""

    def __init__(self, slot: WeightSlot, log: Callable[[str, str], None]) -> None:
        self._slot, self._log = slot, log
        self._lock = threading.Lock()
        self._newest: tuple[int, Arrays] | None = None
        self._written = ABSENT
        self._broken = False
        self._refusal = ""
        self._closed = threading.Event()
        threading.Thread(target=self._keep, name="weights", daemon=True).start()

    def publish(self, version: int, weights: Arrays) -> None:
        self._newest = (version, weights)
        if not self._broken:
            self._refresh()
        self.check()

    def check(self) -> None:
        """Raises if the weights do not fit, which no waiting would mend."""
        if self._refusal:
            raise TaskError(self._refusal)

    def close(self) -> None:
        self._closed.set()
        with self._lock, suppress(*UNREACHABLE):
            self._slot.delete()

    def _keep(self) -> None:
        while not self._closed.wait(_CHECK_SECONDS):
            self._refresh()

    def _refresh(self) -> None:
        with self._lock:
            if self._newest is None or self._closed.is_set():
                return
            version, weights = self._newest
            try:
                stored = self._slot.version()
                if stored != version:
                    self._slot.put(version, weights)
            except redis.OutOfMemoryError:
                megabytes = sum(array.nbytes for array in weights.values()) / 1e6
                self._refusal = (
                    f"Redis has no room for two versions of {megabytes:,.0f} MB of weights; raise "
                    "its maxmemory and resume, or use a smaller network"
                )
                return
            except UNREACHABLE as error:
                if not self._broken:
                    self._log("warning", f"cannot publish weights to {self._slot.name}: {error}")
                self._broken = True
                return
            if stored < self._written:
                self._log("warning", f"{self._slot.name} lost the weights; published them again")
            elif self._broken:
                self._log("info", f"{self._slot.name} is back; published the weights")
            self._written, self._broken = version, False
