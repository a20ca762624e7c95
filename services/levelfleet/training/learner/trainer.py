"""A task's agent on its device. Every learner of a task has one, and they make the same updates."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

from levelfleet.algorithms.base import BaseAgent, ProcessGroup, Setup
from levelfleet.algorithms.parts.demonstrations import input_paths
from levelfleet.core.records import Records
from levelfleet.core.unroll import Unroll
from levelfleet.envs.replays import Replays
from levelfleet.policies.cuda.streams import PrivateStream
from levelfleet.policies.devices import pick_device
from levelfleet.policies.networks.seeding import seeded
from levelfleet.spec import registry
from levelfleet.training.task import Task


class Trainer:
    def __init__(
        self,
        task: Task,
        records: Records | None,
        check_stop: Callable[[], None],
        *,
        device: str,
        threads: int,
        group: ProcessGroup | None = None,
    ) -> None:
        spec, read = task.spec, records.read_file if records else _no_file
        self._task, self.device = task, pick_device(device)
        self._stream = PrivateStream(self.device)
        jobs = {each.job for each in spec.references() if each.field.endswith(".replays")}
        setup = Setup(
            spec, self.device, threads, task.rng, task.new_policy, task.new_network,
            is_pretrained=bool(task.solution or spec.init_from),
            replays={job: Replays(map(read, input_paths(job, read))) for job in jobs},
            read_file=read,
            check_stop=check_stop,
            warn=partial(records.log, "warning") if records else warnings.warn,
            group=group,
        )  # fmt: skip
        with seeded(int(task.rng("agent").integers(2**62))):
            self.agent: BaseAgent = registry.implementation(spec.algorithm.implementation)(setup)

    def close(self) -> None:
        self.agent.close()

    def learn(self, unrolls: Sequence[Unroll], updates: int, progress: float) -> dict[str, float]:
        try:
            with self._stream.entered():
                return self.agent.learn(unrolls, updates, progress)
        finally:
            self.agent.drop_batch()


def _no_file(path: str) -> bytes:
    raise FileNotFoundError(path)
