"""The actor's side of one task, with no transport in it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from levelfleet.actor.inference import Inference
from levelfleet.actor.recording import Recording
from levelfleet.actor.shard import Shard
from levelfleet.algorithms.agent import agent_class
from levelfleet.envs.base import Arrays
from levelfleet.evaluation.trials import try_expert
from levelfleet.levels.course import Course
from levelfleet.networks.devices import pick_device
from levelfleet.stopwatch import Stopwatch
from levelfleet.task import Task
from levelfleet.unroll import ShardPosition, Trial, Unroll


class Actor:
    """A copy of the policy, and the shards that it has been asked to play."""

    def __init__(self, task: Task, check_stop: Callable[[], None], device: str = "cpu") -> None:
        self._task, self._check_stop = task, check_stop
        self._network = task.new_network()
        chosen = pick_device(device, "resources.actor_device")
        self._inference = Inference(self._network, chosen, task.spec.precision)
        self._shards: dict[int, Shard] = {}
        self._course, self.version = Course(), -1
        self._published: Arrays = {}
        self._varies_weights = agent_class(task.spec.algorithm).behaviour.varies_weights
        is_inexact = chosen.type != "cpu" or task.spec.algorithm.lag_limit > 0
        self.batches_shards = is_inexact and not self._varies_weights
        """Whether shards may share a pass of the encoder. That changes their bits."""

    def adopt(self, version: int, published: Arrays) -> None:
        self._course, self._published = Course.split_off(published)
        self._load(self._published)
        self.version = version

    def _load(self, weights: Arrays) -> None:
        self._network.load_weights(weights)
        self._inference.refresh()

    def open(self, shard: int, position: ShardPosition) -> None:
        self._shards[shard] = Shard(self._task, shard, position)

    def roll_out(self, shards: Sequence[int]) -> list[Unroll]:
        """One rollout of each shard."""
        together = [shards] if self.batches_shards else [[shard] for shard in shards]
        return [unroll for group in together for unroll in self._play(group)]

    def try_level(self) -> Trial:
        return try_expert(self._network, self._task, self._check_stop)

    @torch.inference_mode()
    def _play(self, indices: Sequence[int]) -> list[Unroll]:
        shards, watch = [self._shards[index] for index in indices], Stopwatch()
        with watch("rollout"):
            recordings = [shard.begin(self._course) for shard in shards]
            if self._varies_weights:
                self._load(shards[0].behaviour.vary(self._network, self._published))
            for _ in range(self._task.spec.algorithm.rollout):
                self._check_stop()
                with watch("inference"):
                    features = self._encode(recordings)
                for shard, recording, own in zip(shards, recordings, features, strict=True):
                    shard.step(recording, self._network, own, watch)
            unrolls = [s.finish(r, self.version) for s, r in zip(shards, recordings, strict=True)]
        each = {phase: seconds / len(shards) for phase, seconds in watch.seconds.items()}
        return [replace(unroll, timings=each) for unroll in unrolls]

    def _encode(self, recordings: Sequence[Recording]) -> list[np.ndarray]:
        unseen = [recording.unseen_stacks() for recording in recordings]
        stacks = np.concatenate(unseen) if len(unseen) > 1 else unseen[0]
        features = self._inference.encode(stacks) if len(stacks) else np.empty(0)
        parts = np.split(features, np.cumsum([len(part) for part in unseen[:-1]], dtype=int))
        return [recording.features(part) for recording, part in zip(recordings, parts, strict=True)]
