"""Where the learners of a team find each other: beside the weights, so no other port is opened."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist
import xxhash

from levelfleet.transport.weights import UNREACHABLE, WeightSlot, open_slot

_RETRY_SECONDS = 0.05


class Rendezvous(dist.Store):
    """As much of a store as gloo and NCCL use. It waits until `check_stop` raises."""

    def __init__(self, url: str, key: str, check_stop: Callable[[], None]) -> None:
        super().__init__()
        self._url, self._key, self._check_stop = url, key, check_stop
        self._written: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._written[key] = value.encode() if isinstance(value, str) else bytes(value)
        while not self._write_all():
            self._pause()

    def get(self, key: str) -> bytes:
        while not (value := self._read(key)):
            self._pause()
            self._write_all()  # Redis may have been restarted
        return value

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(map(self._read, keys))

    def _slot(self, key: str) -> WeightSlot:
        return open_slot(self._url, f"{self._key}-{xxhash.xxh3_64_hexdigest(key.encode())}")

    def _read(self, key: str) -> bytes:
        with suppress(*UNREACHABLE):
            return self._slot(key).read()
        return b""

    def _write_all(self) -> bool:
        with suppress(*UNREACHABLE):
            for key, value in self._written.items():
                self._slot(key).write(value)
            return True
        return False

    def _pause(self) -> None:
        self._check_stop()
        time.sleep(_RETRY_SECONDS)
