"""The Ray actors that workers live in. The dashboard lists them by these class names.

The coordinator imports this module, so torch is imported only once a worker runs.
"""

import gc
import logging
import resource

import ray

from levelfleet.core.settings import Settings
from levelfleet.worker.title import show_in_title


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
        worker = getattr(roles, self.role_class)(
            self._name, host, coordinator, Settings(**settings)
        )
        worker.show = show_in_title
        worker.run()


class LevelfleetActor(_Shell):
    role_class = "ActorWorker"


class LevelfleetLearner(_Shell):
    role_class = "LearnerWorker"
