"""The Ray actors that workers live in. The dashboard lists them by these class names.

The coordinator imports this module, so torch is imported only once a worker runs.
"""

import ctypes
import gc
import logging
import resource
from pathlib import Path

import ray

from levelfleet.core.settings import Settings


class _Shell:
    role_class: str

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name

    def serve(self, coordinator: str, settings: dict[str, float]) -> None:
        gc.disable()  # collecting would take a quarter of the imports' time, and free nothing
        import torch

        from levelfleet.worker import roles

        gc.freeze()
        gc.enable()

        torch.set_num_threads(1)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # shared frames are open files
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("levelfleet").setLevel(logging.INFO)
        host = ray.util.get_node_ip_address()
        role = getattr(roles, self.role_class)
        worker = role(self._name, host, coordinator, Settings(**settings))
        worker.run(_show_in_title)


class LevelfleetActor(_Shell):
    role_class = "ActorWorker"


class LevelfleetLearner(_Shell):
    role_class = "LearnerWorker"


def _show_in_title(text: str) -> None:
    """Says what the worker is doing in its command line, as `ps` and Ray's dashboard API show it.

    Ray's metrics have the first argument as a label, and `setproctitle` cannot write a second.
    """
    # Ray has put its own short title over the arguments, and the room after that is unused.
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start, end = int(fields[45]), int(fields[46])
    if 0 < start < end:
        begin = start + len(ctypes.string_at(start)) + 1
        room = max(end - begin - 1, 0)
        ctypes.memmove(begin, text.encode()[:room].ljust(room, b"\0"), room)
