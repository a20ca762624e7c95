"""Imports what workers need once for a node, and forks each worker from that.

So a worker starts in milliseconds, and shares its libraries' memory with the others. Where there is
no fork server, or forking is not safe, Ray starts workers in its usual way.
"""

import ctypes
import gc
import json
import logging
import os
import runpy
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from levelfleet.worker.fork_request import SOCKET_VARIABLE, WORKER_MODULE

_PR_SET_PDEATHSIG = 1

_log = logging.getLogger(__name__)


def start() -> None:
    """Call it while this process has one thread and no connection, in a private working folder."""
    path = Path("fork-server").resolve()
    path.unlink(missing_ok=True)
    os.environ[SOCKET_VARIABLE] = str(path)
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        # Ray 2.60 reads a worker's job from the environment only once, as it is imported.
        serve = _serve_without_ray if version("ray").startswith("2.60.") else _serve
        _fork(partial(serve, listener))


def _fork(work: Callable[[], None]) -> None:
    """The child ends with its work, or with this process."""
    if os.fork():
        return
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        work()
    except SystemExit:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve_without_ray(listener: socket.socket) -> None:
    """In a new interpreter, so that each worker imports Ray for itself."""
    listener.set_inheritable(True)
    room = " " * 200  # a worker's title, which names its job, is written over these arguments
    os.execv(sys.executable, [sys.executable, "-m", __name__, str(listener.fileno()), room])


def _serve(listener: socket.socket) -> None:
    gc.disable()  # collecting would take a quarter of the imports' time, and free nothing
    for name in ("worker.roles", "jobs.evaluate.work", "jobs.experts.search.solver"):
        import_module(f"levelfleet.{name}")
    gc.freeze()  # or each worker's collector would copy these pages
    gc.enable()
    # A fork keeps no other thread, and no hold on a GPU. CUDA's driver starts a thread too.
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        return _log.warning("an import has started a thread, so workers will not be forked")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while True:
        with listener.accept()[0] as connection:
            _fork(partial(_become_worker, listener, connection))


def _become_worker(listener: socket.socket, connection: socket.socket) -> None:
    import numpy as np
    import torch

    listener.close()
    with connection, connection.makefile() as lines:
        request = json.loads(lines.readline())
        connection.sendall(b"1")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # As Ray does for a worker of its own: it ends the whole group, and the kernel picks it first.
    os.setpgid(0, 0)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.environ.clear()
    os.environ.update(request["environment"])
    np.random.seed()
    torch.default_generator.seed()
    sys.argv[1:] = request["arguments"]
    runpy.run_module(WORKER_MODULE, run_name="__main__")


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
