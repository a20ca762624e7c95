"""Another program, which fills a disk."""

import threading
from contextlib import contextmanager, suppress

_BLOCK = bytes(2**20)


def fill(path):
    with suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(_BLOCK)


@contextmanager
def kept_full(folder):
    """Whatever space comes free is taken at once."""
    path, done = folder / "filler", threading.Event()

    def keep():
        while not done.wait(0.005):
            fill(path)

    fill(path)
    thread = threading.Thread(target=keep)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        path.unlink()
