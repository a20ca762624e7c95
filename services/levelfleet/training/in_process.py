"""Training without a cluster: the learner's own thread plays the shards in turn."""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import cycle, islice

from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.records import Ending, Records
from levelfleet.core.unroll import ShardPosition, Trial
from levelfleet.spec.stages import Order
from levelfleet.training.actor.actor import Actor
from levelfleet.training.learner.learner import Learner
from levelfleet.training.learner.ports import Collected
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task


def train(order: Order, records: Records, check_stop: Callable[[], None]) -> Ending:
    task = Task.of(order)
    trainer = Trainer(task, records, check_stop, device=order.device, threads=order.threads)
    if (device := task.spec.resources.actor_device) == "auto":
        device = "cpu" if task.spec.algorithm.perturbation else trainer.device.type
    with closing(Actor(task, check_stop, device, records.log)) as actor:
        actor.cores = order.threads
        return Learner(task, trainer, SerialFeed(actor), records, check_stop).run()


class SerialFeed:
    def __init__(self, actor: Actor) -> None:
        self._actor, spec = actor, actor.task.spec
        self._turns = cycle(range(spec.shards))
        self._unrolls_per_update = spec.algorithm.envs_per_update // spec.resources.shard_size

    def start(self, positions: Sequence[ShardPosition]) -> None:
        for shard, position in enumerate(positions):
            self._actor.open(shard, position)

    def publish(self, version: int, weights: Arrays) -> None:
        self._actor.adopt(version, weights)

    def play_ahead(self) -> None:
        """`collect` plays it, with the same weights."""

    def collect(self) -> Collected:
        shards = sorted(islice(self._turns, self._unrolls_per_update))
        return Collected(self._actor.roll_out(shards))

    def try_level(self) -> Trial:
        return self._actor.try_level()
