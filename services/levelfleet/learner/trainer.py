"""The agent on its engine. Every learner of a task has one, and they make the same updates."""

import time
from collections.abc import Callable, Sequence

import torch

from levelfleet.algorithms.agent import agent_class
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Engine, Team
from levelfleet.networks.devices import pick_device
from levelfleet.stopwatch import Stopwatch
from levelfleet.task import Task
from levelfleet.unroll import Unroll

# Compiling takes up to a minute, which a shorter task would not win back.
_STEPS_WORTH_COMPILING = 5_000_000


class Trainer:
    def __init__(
        self,
        task: Task,
        check_stop: Callable[[], None],
        warn: Callable[[str], None],
        *,
        device: str,
        threads: int,
        team: Team | None = None,
    ) -> None:
        spec, chosen = task.spec, pick_device(device)
        self._task = task
        is_long = spec.kind == "train" and spec.budget >= _STEPS_WORTH_COMPILING
        self.engine = Engine(
            task.new_network(),
            chosen,
            micro_batch=spec.resources.micro_batch,
            threads=threads,
            precision=spec.precision,
            compiled=chosen.type == "cuda" and is_long,
            team=team,
            check_stop=check_stop,
            warn=warn,
        )
        self.agent = agent_class(spec.algorithm)(spec.algorithm, self.engine)

    def close(self) -> None:
        self.engine.close()

    def learn(self, unrolls: Sequence[Unroll], updates: int, progress: float) -> dict[str, float]:
        """Makes the update that follows `updates` others, and returns its metrics."""
        task, engine, watch = self._task, self.engine, Stopwatch(time.monotonic)
        with watch("batch_seconds"):
            batch = Batch(unrolls)
            if task.spec.network.center and not (updates or task.solution or task.spec.init_from):
                engine.network.center_on(engine.tensor(batch.sample_stacks(256)))
            engine.load(batch)
        with watch("update_seconds"):
            metrics = self.agent.update(batch, progress, task.rng("update", updates))
            # Weights can be finite, and yet so large that the next pass is not.
            metrics["value"] = engine.values(batch.observations[:4, -1]).mean()
            engine.unload()
            values = torch.stack(list(metrics.values())).tolist()  # the one wait for a GPU
        return dict(zip(metrics, values, strict=True)) | watch.seconds
