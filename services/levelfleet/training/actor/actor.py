"""The actor's side of one task, with no transport in it."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from statistics import median

import numpy as np

from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.unroll import ShardPosition, Trial, Unroll
from levelfleet.policies.devices import pick_device
from levelfleet.policies.inference import Infer, Inference, Inputs, split
from levelfleet.policies.policy import Policy
from levelfleet.spec import registry
from levelfleet.training.actor.recording import Allocate
from levelfleet.training.actor.shard import Shard
from levelfleet.training.level_assignment import LevelAssignment
from levelfleet.training.task import Task
from levelfleet.training.trials import try_expert

_ROLLOUTS_BETWEEN_TRIES = 32
Log = Callable[[str, str], None]
"""Takes a severity and a message."""
_PROBE_WARM_UP, _PROBE_STEPS = 2, 5


def _warn(severity: str, message: str) -> None:
    if severity != "info":
        warnings.warn(message, stacklevel=2)


class Actor:
    """A copy of the policy, and the shards that it has been asked to play."""

    def __init__(
        self, task: Task, check_stop: Callable[[], None], device: str = "cpu", log: Log = _warn
    ) -> None:
        self.task, self._check_stop, self._log = task, check_stop, log
        self._agent = task.spec.algorithm
        self._inference = Inference(
            task.new_policy(),
            pick_device(device, "resources.actor_device"),
            task.spec.precision,
            lambda message: log("warning", message),
        )
        self._shards: dict[int, Shard] = {}
        self._assignment, self.version = LevelAssignment(), -1
        self._weights: Arrays = {}
        self._batching = Batching()
        self.cores = 1
        """For all of its envs together."""
        self.remote: Infer | None = None
        """The learner's inference, where that is on offer."""
        self._prefers_remote: bool | None = None
        if task.spec.resources.inference != "auto" or self._inference.is_captured:
            self._prefers_remote = task.spec.resources.inference == "learner"

    def close(self) -> None:
        while self._shards:
            self._shards.popitem()[1].close()

    def adopt(self, version: int, published: Arrays) -> None:
        self._assignment, self._weights = LevelAssignment.split_off(published)
        self._inference.load(self._weights)
        self.version = version

    def open(self, shard: int, position: ShardPosition) -> None:
        if before := self._shards.get(shard):
            before.close()
        self._shards[shard] = Shard(
            self.task, self._inference.policy, shard, position, self._check_stop
        )

    def roll_out(self, indices: Sequence[int], allocate: Allocate = np.empty) -> list[Unroll]:
        """One rollout of each shard."""
        shards = [self._shards[index] for index in indices]
        if perturbation := self._agent.perturbation:
            return [self._play_perturbed(shard, perturbation, allocate) for shard in shards]
        return self._play(shards, allocate) if shards else []

    def try_level(self) -> Trial:
        self._judged.load_weights(self._weights)
        return try_expert(self._judged, self.task, self._check_stop)

    @cached_property
    def _judged(self) -> Policy:
        """On the CPU and in float32, as users will play it."""
        return self.task.new_policy()

    @property
    def _is_remote(self) -> bool:
        return bool(self.remote and self._prefers_remote)

    def _play_perturbed(self, shard: Shard, perturbation: str, allocate: Allocate) -> Unroll:
        self._inference.load(self._weights)
        perturb, policy = registry.implementation(perturbation), self._inference.policy
        rng = partial(self.task.rng, "agent", self._assignment.round)
        with self._inference.stream.entered():
            constants = perturb(self._agent, shard.index, rng, policy)
        (unroll,) = self._play([shard], allocate)
        shape = unroll.arrays["rewards"].shape
        unroll.arrays.update({name: np.full(shape, value) for name, value in constants.items()})
        return unroll

    def _play(self, shards: Sequence[Shard], allocate: Allocate) -> list[Unroll]:
        """While one group's envs step on their own cores, the other group's actions are chosen."""
        # Half of the shards must be able to fill the cores, as the others may be waiting.
        cores = 1 if self.cores == 1 else max(-(-2 * self.cores // max(len(self._shards), 2)), 2)
        clock, cpu_began = time.perf_counter, time.thread_time()
        began, spent, laps = clock(), {"inference": 0.0, "env": 0.0}, []
        for shard in shards:
            shard.begin(self._assignment, cores, allocate)
        if self.remote and self._prefers_remote is None:
            self._probe(self.remote, [shard.inputs for shard in shards])
        groups = self._batching.groups(shards) if cores > 1 else [shards]
        choosers = [self._chooser(group) for group in groups]
        for step in range(self._agent.rollout + 1):
            self._check_stop()
            laps.append(clock())
            for group, choose in zip(groups, choosers, strict=True):
                before = clock()
                for shard in group if step else ():
                    shard.receive()
                received = chosen = clock()
                if step < self._agent.rollout:
                    choices, chosen = choose([shard.inputs for shard in group]), clock()
                    for shard, choice in zip(group, choices, strict=True):
                        shard.send(choice)
                spent["inference"] += chosen - received
                spent["env"] += received - before + clock() - chosen
        self._batching.observe(len(groups), float(np.median(np.diff(laps))) / len(shards))
        unrolls = [shard.finish(self.version) for shard in shards]
        spent["rollout"] = clock() - began
        # An actor that waits for nothing reports CPU time, whose clock is too slow for every step.
        waits = cores > 1 or self._inference.is_captured or self._is_remote
        share = 1 if waits else (time.thread_time() - cpu_began) / spent["rollout"]
        timings = {timer: share * seconds / len(shards) for timer, seconds in spent.items()}
        return [replace(u, timings=timings, remote_inference=self._is_remote) for u in unrolls]

    def _chooser(self, group: Sequence[Shard]) -> Callable[[Sequence[Inputs]], list[Arrays]]:
        begin = partial(self._inference.begin, probe_steps=max(self._agent.rollout // 16, 4))
        if self._is_remote or self._inference.is_captured or self._agent.lag_limit:
            infer = self.remote if self.remote and self._is_remote else begin()
            return lambda parts: split(infer(parts), parts)
        # A batch's size changes its bits, so where runs repeat, each shard is a batch of its own.
        infers = [begin() for _ in group]
        return lambda parts: [infer([part]) for infer, part in zip(infers, parts, strict=True)]

    def _probe(self, remote: Infer, parts: Sequence[Inputs]) -> None:
        def milliseconds(infer: Infer) -> float:
            laps = []
            for _ in range(_PROBE_WARM_UP + _PROBE_STEPS):
                self._check_stop()
                began = time.perf_counter()
                infer(parts)
                laps.append(time.perf_counter() - began)
            return 1000 * median(laps[_PROBE_WARM_UP:])

        here, there = milliseconds(self._inference.begin(probe_steps=0)), milliseconds(remote)
        self._prefers_remote = there < here
        self._log(
            "info",
            f"inference runs on the {'learner' if there < here else 'actor'}: a step takes "
            f"{here:.2f} ms on the actor, and {there:.2f} ms by way of the learner",
        )


class Batching:
    """Shards that step together cost the fewest passes of the policy. Halves in turn hide the envs'
    time behind those. Which is quicker depends on the machine and the game, so both are tried."""

    def __init__(self) -> None:
        self._seconds = {1: 0.0, 2: 0.0}
        self._rollouts = 0

    def groups(self, shards: Sequence[Shard]) -> list[Sequence[Shard]]:
        if len(shards) < 2:
            return [shards]
        self._rollouts += 1
        best, other = sorted(self._seconds, key=self._seconds.__getitem__)
        count = best if self._rollouts % _ROLLOUTS_BETWEEN_TRIES else other
        return [shards[start::count] for start in range(count)]

    def observe(self, groups: int, seconds: float) -> None:
        """Of a typical step of one shard, in a rollout with so many groups."""
        self._seconds[groups] = seconds
