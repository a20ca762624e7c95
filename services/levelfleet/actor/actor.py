"""The actor's side of one task, with no transport in it."""

from collections.abc import Callable

from levelfleet.actor.shard import Shard
from levelfleet.envs.base import Arrays
from levelfleet.evaluation.trials import try_expert
from levelfleet.task import Task
from levelfleet.unroll import ShardPosition, Trial, Unroll


class Actor:
    """A copy of the policy, and the shards that it has been asked to play."""

    def __init__(self, task: Task, check_stop: Callable[[], None]) -> None:
        self._task, self._check_stop = task, check_stop
        self._network = task.new_network()
        self._shards: dict[int, Shard] = {}
        self.version = -1

    def adopt(self, version: int, weights: Arrays) -> None:
        self._network.load_weights(weights)
        self.version = version

    def open(self, shard: int, position: ShardPosition) -> None:
        self._shards[shard] = Shard(self._task, shard, position)

    def roll_out(self, shard: int) -> Unroll:
        return self._shards[shard].roll_out(self._network, self.version, self._check_stop)

    def try_level(self) -> Trial:
        return try_expert(self._network, self._task, self._check_stop)
