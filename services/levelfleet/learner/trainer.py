"""The agent on its engine. Every learner of a task has one, and they make the same updates."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from levelfleet.algorithms.agent import agent_class
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Engine, Team
from levelfleet.algorithms.parts import make_parts
from levelfleet.networks.devices import pick_device
from levelfleet.reports import Records
from levelfleet.stopwatch import Stopwatch
from levelfleet.task import Task
from levelfleet.unroll import Unroll

# Compiling takes up to a minute, which a shorter task would not win back.
_STEPS_WORTH_COMPILING = 5_000_000


class Trainer:
    def __init__(
        self,
        task: Task,
        records: Records,
        check_stop: Callable[[], None],
        *,
        device: str,
        threads: int,
        team: Team | None = None,
    ) -> None:
        spec, chosen = task.spec, pick_device(device)
        self._task, warn = task, partial(records.log, "warning")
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
        parts = make_parts(spec, self.engine, records.read_file, warn)
        scores_levels = spec.sampler.name == "plr"
        self.agent = agent_class(spec.algorithm)(spec.algorithm, self.engine, parts, scores_levels)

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
            for number, part in enumerate(self.agent.parts):
                part.begin_update(task.rng("parts", updates, number))
        with watch("update_seconds"):
            metrics = self.agent.update(batch, progress, task.rng("update", updates))
            # Weights can be finite, and yet so large that the next pass is not.
            metrics["value"] = engine.values(batch.observations[:4, -1]).mean()
            engine.unload()
            values = torch.stack(list(metrics.values())).tolist()  # the one wait for a GPU
        return dict(zip(metrics, values, strict=True)) | watch.seconds
