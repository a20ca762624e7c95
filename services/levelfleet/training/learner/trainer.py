"""The agent on its engine. Every learner of a task has one, and they make the same updates."""

import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch

from levelfleet.algorithms.agent import agent_class
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Engine, Team
from levelfleet.algorithms.parts.demonstrations import read_replays
from levelfleet.algorithms.parts.making import make_parts
from levelfleet.core.records import Records
from levelfleet.core.stopwatch import Stopwatch
from levelfleet.core.unroll import Unroll
from levelfleet.policies.cuda.streams import Lane
from levelfleet.policies.devices import pick_device
from levelfleet.policies.networks.actor_critic import seeded
from levelfleet.training.task import Task

_MOST_VALUES_OBSERVED = 4_000_000


class Trainer:
    def __init__(
        self,
        task: Task,
        records: Records | None,
        check_stop: Callable[[], None],
        *,
        device: str,
        threads: int,
        team: Team | None = None,
    ) -> None:
        spec, chosen = task.spec, pick_device(device)
        self._task, self.device = task, chosen
        warn: Callable[[str], None] = partial(records.log, "warning") if records else warnings.warn
        self._lane = Lane(chosen)
        self.engine = Engine(
            task.new_network(),
            chosen,
            micro_batch=spec.resources.micro_batch,
            threads=threads,
            precision=spec.precision,
            team=team,
            check_stop=check_stop,
            warn=warn,
        )
        read = records.read_file if records else _no_file
        jobs = (each.job for each in spec.references() if each.field.endswith(".replays"))
        replays = {job: read_replays(job, read) for job in dict.fromkeys(jobs)}
        scores_levels, make_agent = spec.sampler.name == "plr", agent_class(spec.algorithm)
        with seeded(int(task.rng("agent").integers(2**62))):
            parts = make_parts(spec, self.engine, replays, read, warn)
            self.agent = make_agent(spec.algorithm, self.engine, parts, scores_levels, replays)

    def close(self) -> None:
        self.agent.release_graphs()
        self.engine.close()

    def learn(self, unrolls: Sequence[Unroll], updates: int, progress: float) -> dict[str, float]:
        """Makes the update that follows `updates` others, and returns its metrics."""
        try:
            with self._lane.entered():
                return self._learn(unrolls, updates, progress)
        finally:
            self.engine.unload()
            for part in self.agent.parts:
                part.end_update()

    def _learn(self, unrolls: Sequence[Unroll], updates: int, progress: float) -> dict[str, float]:
        task, engine, watch = self._task, self.engine, Stopwatch(time.monotonic)
        with watch("batch_seconds"):
            batch = Batch(unrolls, merges=not engine.captures)
            if task.spec.network.center and not (updates or task.solution or task.spec.init_from):
                engine.network.center_on(engine.tensor(batch.sample_stacks(256)))
            engine.load(batch)
            for number, part in enumerate(self.agent.parts):
                part.begin_update(batch, progress, task.rng("parts", updates, number))
            self.agent.updates = updates
        with watch("update_seconds"):
            metrics = self.agent.update(batch, progress, task.rng("update", updates))
            # Weights can be finite, and yet so large that the next pass is not.
            metrics["value"] = engine.values(batch.observations[:4, -1]).mean()
            self._observe_inputs(batch)
            values = torch.stack(list(metrics.values())).tolist()  # the one wait for a GPU
        return dict(zip(metrics, values, strict=True)) | watch.seconds

    def _observe_inputs(self, batch: Batch) -> None:
        """After the update, so that it saw each observation just as the actors did."""
        network, seen = self.engine.network, batch.observations[:, :-1].ravel()
        if network.moments:
            stride = -(-seen.size * network.moments.mean.numel() // _MOST_VALUES_OBSERVED)
            stacks = self.engine.tensor(batch.stacks_of(seen[::stride]))
            network.moments.observe(network.scaled(stacks))


def _no_file(path: str) -> bytes:
    raise FileNotFoundError(path)
