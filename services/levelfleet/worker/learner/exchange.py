"""Who plays which shard, and which unrolls count. This is the learner's side of the streams.

A shard has at most one unroll that is asked for or queued, so memory is bounded. An unroll counts
only if it answers the open grant of its shard, which shuts out duplicates and replaced actors.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.unroll import ShardPosition, Trial, Unroll
from levelfleet.training.learner.ports import Collected
from levelfleet.training.task import Task
from levelfleet.transport.v1.unrolls_pb2 import Grant
from levelfleet.worker.learner.inference import InferenceServer

Send = Callable[[Grant], None]


@dataclass
class _ShardRecord:
    position: ShardPosition
    wanted: bool = False
    holder: Send | None = None
    """The stream on which the shard is open."""
    granted: bool = False


class Exchange:
    """A `Feed` whose actors come and go. Streams call it from any thread."""

    def __init__(
        self,
        task: Task,
        publish: Callable[[int, Arrays], None],
        while_waiting: Callable[[float], None],
        inference: InferenceServer | None = None,
    ) -> None:
        """`while_waiting` gets the seconds since an actor last sent anything, and may raise."""
        options = task.spec.algorithm
        self.task, self.layout, self.inference = task, task.layout, inference
        self._publish, self._while_waiting = publish, while_waiting
        self._lag_limit = options.lag_limit
        self._unrolls_per_update = options.envs_per_update // self.layout.slots
        self._changed = threading.Condition()
        self._roster: Sequence[str] = ()
        # An actor that reconnects has two streams until the old one is seen to be dead.
        self._streams: dict[str, list[Send]] = {}
        self._shards: list[_ShardRecord] = []
        self._queue: list[Unroll] = []
        self._version = 0
        self._trial_wanted = False
        self._trial_holder: Send | None = None
        self._trial: Trial | None = None
        self._dropped = 0
        self._heard_at = time.monotonic()

    def start(self, positions: Sequence[ShardPosition]) -> None:
        self._shards = [_ShardRecord(position) for position in positions]

    def publish(self, version: int, weights: Arrays) -> None:
        if self.inference:
            self.inference.published = weights
        self._publish(version, weights)
        with self._changed:
            self._version = version

    def play_ahead(self) -> None:
        with self._changed:
            self._ask_idle_shards()

    def collect(self) -> Collected:
        self._wait_until(self._batch_is_ready)
        with self._changed:
            depth, count = len(self._queue), self._unrolls_per_update
            unrolls, self._queue = self._queue[:count], self._queue[count:]
            if self._lag_limit:
                self._ask_idle_shards()  # they play on while the learner learns
            metrics = {"queued_unrolls": float(depth), "dropped_unrolls": float(self._dropped)}
            self._dropped = 0
        return Collected(sorted(unrolls, key=lambda unroll: unroll.shard), metrics)

    def try_level(self) -> Trial:
        with self._changed:
            self._trial, self._trial_wanted, self._trial_holder = None, True, None
            self._send_grants()
        self._wait_until(lambda: self._trial is not None)
        assert self._trial is not None
        return self._trial

    def set_roster(self, actors: Sequence[str]) -> None:
        with self._changed:
            self._roster = tuple(actors)
            self._send_grants()

    def connect(self, actor: str, send: Send) -> None:
        with self._changed:
            self._streams.setdefault(actor, []).append(send)
            self._send_grants()

    def disconnect(self, actor: str, send: Send) -> None:
        with self._changed:
            self._streams[actor].remove(send)
            if not self._streams[actor]:
                del self._streams[actor]
            self._send_grants()

    def receive(self, send: Send, unroll: Unroll) -> None:
        with self._changed:
            shard = self._shards[unroll.shard] if 0 <= unroll.shard < len(self._shards) else None
            if not (
                shard
                and shard.granted
                and shard.holder is send
                and shard.position.sequence == unroll.sequence
            ):
                self._dropped += 1
                return
            shard.position, shard.wanted, shard.granted = unroll.next_position, False, False
            self._queue.append(unroll)
            self._heard_at = time.monotonic()
            self._changed.notify()

    def receive_trial(self, send: Send, version: int, trial: Trial) -> None:
        with self._changed:
            if self._trial_wanted and send is self._trial_holder and version == self._version:
                self._trial, self._trial_wanted = trial, False
                self._changed.notify()

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        self._heard_at = time.monotonic()
        while True:
            with self._changed:
                if self._changed.wait_for(ready, timeout=0.1):
                    return
            self._while_waiting(time.monotonic() - self._heard_at)

    def _batch_is_ready(self) -> bool:
        fresh = [u for u in self._queue if 0 <= self._version - u.version <= self._lag_limit]
        self._dropped += len(self._queue) - len(fresh)
        self._queue = fresh
        self._ask_idle_shards()
        return len(fresh) >= self._unrolls_per_update

    def _ask_idle_shards(self) -> None:
        queued = {unroll.shard for unroll in self._queue}
        for index, shard in enumerate(self._shards):
            shard.wanted = index not in queued
        self._send_grants()

    def _owner(self, shard: int) -> Send | None:
        streams = self._roster and self._streams.get(self._roster[shard % len(self._roster)])
        return streams[-1] if streams else None

    def _send_grants(self) -> None:
        grants: defaultdict[Send, list[Grant]] = defaultdict(list)
        for index, shard in enumerate(self._shards):
            owner = self._owner(index)
            if owner is not shard.holder:
                shard.holder, shard.granted = None, False
            if owner and shard.wanted and not shard.granted:
                sequence, state = shard.position
                grant = Grant(weight_version=self._version, shard=index, sequence=sequence)
                if shard.holder is None:
                    grant.open, grant.state = True, state
                shard.holder, shard.granted = owner, True
                grants[owner].append(grant)
        for send, together in grants.items():
            for grant in together:
                grant.has_more = grant is not together[-1]
                send(grant)
        if self._trial_wanted and (owner := self._owner(0)) is not self._trial_holder:
            self._trial_holder = owner
            if owner:
                owner(Grant(weight_version=self._version, trial=True))
