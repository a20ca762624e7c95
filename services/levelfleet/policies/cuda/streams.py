"""CUDA streams, so that the jobs and the acting step in one process never queue behind another."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch

_STREAMS_OF_A_PRIORITY = 32
_holders: "WeakValueDictionary[int, PrivateStream]" = WeakValueDictionary()
_choosing = threading.Lock()


class PrivateStream:
    """A stream that nothing else uses. On a CPU it does nothing.

    torch deals out a few streams in turn, and a capture takes in whatever is sent to its stream.
    """

    def __init__(self, device: torch.device, *, urgent: bool = False) -> None:
        self.stream: torch.cuda.Stream | None = None
        """None on a CPU, and where all are taken."""
        if device.type != "cuda":
            return
        with _choosing:
            for priority in (-3, -2, -1, 0) if urgent else (0, -1, -2, -3):
                for _ in range(_STREAMS_OF_A_PRIORITY):
                    stream = torch.cuda.Stream(device, priority=priority)
                    if stream.cuda_stream not in _holders:
                        _holders[stream.cuda_stream], self.stream = self, stream
                        return

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Work inside follows what the thread's stream was given before, and is done at the end."""
        if self.stream is None:
            yield
            return
        self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
        with torch.cuda.stream(self.stream):
            try:
                yield
            finally:
                self.stream.synchronize()


def is_urgent(device: torch.device) -> bool:
    """Whether this thread's stream goes before others."""
    return device.type == "cuda" and torch.cuda.current_stream(device).priority < 0
