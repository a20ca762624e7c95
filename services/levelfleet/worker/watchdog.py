"""Notices a thread that is stuck, in a process whose other threads still send heartbeats."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOOKS = 10


class Watchdog:
    """Watches the thread that made it, while that thread is `busy`."""

    def __init__(self, seconds: float, on_hang: Callable[[str], None]) -> None:
        """`on_hang` gets the stack, after so long with no call of `feed`."""
        self._pause, self._on_hang = seconds / _LOOKS, on_hang
        self._watched, self._is_busy, self._looks = threading.get_ident(), False, 0
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def feed(self) -> None:
        self._looks = 0

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._looks, self._is_busy = 0, True
        try:
            yield
        finally:
            self._is_busy = False

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        # It counts looks and not time, so a process that was suspended has not hung.
        while not self._closed.wait(self._pause):
            self._looks += self._is_busy
            if self._looks > _LOOKS and (frame := sys._current_frames().get(self._watched)):
                return self._on_hang("".join(traceback.format_stack(frame)))
