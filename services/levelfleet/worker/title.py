"""Says what a worker is doing in its command line, which `ps` and Ray's dashboard API show."""

import ctypes
from pathlib import Path


def show_in_title(text: str) -> None:
    """As a second argument. Ray's metrics have the first as a label, so it must stay as it is.

    `setproctitle` cannot do that, as it writes a single argument.
    """
    # Ray has put its own short title over the arguments, and the room after that is unused.
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start, end = int(fields[45]), int(fields[46])
    if 0 < start < end:
        begin = start + len(ctypes.string_at(start)) + 1
        room = max(end - begin - 1, 0)
        ctypes.memmove(begin, text.encode()[:room].ljust(room, b"\0"), room)
