"""Gives a finished task's memory back to the system, so that a warm worker stays small."""

import ctypes
import gc
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

# Less growth is not worth a collection, which would slow a row of small tasks.
_WORTHWHILE_BYTES = 16e6
_M_TRIM_THRESHOLD = -1
# glibc looks at the end of an arena whenever a block of over 64 KB is freed in it.
_BLOCK_BYTES = 100_000

_trimming = threading.Lock()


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
            _trim_arenas()
            self._swept_size = _size()


def _trim_arenas() -> None:
    """`malloc_trim` skips the free end of each thread's arena, which can be 64 MB.

    New threads get the unused arenas, and then the others in turn. So twice as many threads as
    arenas reach them all, and each frees a block while the threshold for trimming is zero.
    """
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    arenas, threshold = map(os.environ.get, ("MALLOC_ARENA_MAX", "MALLOC_TRIM_THRESHOLD_"))
    if not (arenas and threshold):
        return
    threads = 2 * int(arenas)
    all_alive = threading.Barrier(threads)

    def visit(_: int) -> None:
        bytearray(_BLOCK_BYTES)
        all_alive.wait()

    with _trimming, ThreadPoolExecutor(threads) as pool:
        libc.mallopt(_M_TRIM_THRESHOLD, 0)
        try:
            list(pool.map(visit, range(threads)))
        finally:
            all_alive.abort()  # in case a thread could not be started
            libc.mallopt(_M_TRIM_THRESHOLD, int(threshold))


def _size() -> int:
    return psutil.Process().memory_info().rss
