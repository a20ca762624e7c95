"""Gives a finished task's memory back to the system, so that a warm worker stays small."""

import ctypes
import gc
import threading
from collections.abc import Callable
from typing import Any

import psutil

# Less growth is not worth a collection, which would slow a row of small tasks.
_WORTHWHILE_BYTES = 16e6


class Sweeper:
    def __init__(self) -> None:
        self._swept_size = _size()

    def start_task(self, task: Callable[..., None], *arguments: Any) -> None:
        """Runs it on a thread of its own, and sweeps once that has ended."""
        # A thread's own caches, such as oneDNN's buffers, last until it ends.
        thread = threading.Thread(target=task, args=arguments, daemon=True)
        thread.start()
        threading.Thread(target=self._sweep_after, args=(thread,), daemon=True).start()

    def _sweep_after(self, thread: threading.Thread) -> None:
        thread.join()
        if _size() - self._swept_size > _WORTHWHILE_BYTES:
            gc.collect()  # it counts objects and not bytes, so would come late by itself
            ctypes.CDLL(None).malloc_trim(0)
            self._swept_size = _size()


def _size() -> int:
    return psutil.Process().memory_info().rss
