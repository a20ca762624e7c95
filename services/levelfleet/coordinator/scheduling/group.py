"""A running attempt and its workers, and the orders that follow from that."""

import secrets
from collections import Counter
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from levelfleet.coordinator.scheduling.machines import Worker
from levelfleet.coordinator.scheduling.shares import deal
from levelfleet.jobs.attempt import Attempt
from levelfleet.spec.stages import TRAIN
from levelfleet.transport.v1 import workers_pb2


@dataclass(eq=False)
class Group:
    attempt: Attempt
    leader: Worker
    """The first learner, or the one worker of a task without actors."""
    followers: list[Worker]
    actors: list[Worker]
    hand_over: bool
    weights_key: str = field(default_factory=lambda: secrets.token_hex(8))
    stop_by: float | None = None
    notice: str | None = None
    actor_lost_at: float = float("-inf")
    latecomers: set[Worker] = field(default_factory=set)
    """Actors that joined after the attempt began."""

    def __post_init__(self) -> None:
        self.checkpoint_steps = self.attempt.folder.checkpoint_steps()

    @property
    def roster(self) -> list[str]:
        """Until a latecomer has started, another actor stands in for it."""
        present = [actor for actor in self.actors if actor.pid or actor not in self.latecomers]
        stand_ins = cycle(present or self.actors)
        names = [(actor if actor in present else next(stand_ins)).name for actor in self.actors]
        if len(names) < 2 or not any(actor.gpu for actor in self.actors):
            return names
        # One actor plays for a whole GPU host, so shards go by cores, and not by heads.
        heads = Counter(actor.node for actor in self.actors)
        cores = [actor.node.cpus / heads[actor.node] for actor in self.actors]
        return [names[i] for i in deal(self.attempt.training.shards, cores, assured=len(names))]

    @property
    def workers(self) -> list[Worker]:
        return [self.leader, *self.followers, *self.actors]

    @property
    def is_starved(self) -> bool:
        return self.attempt.stage == TRAIN and not self.actors

    def notify(self) -> None:
        for worker in self.workers:
            worker.notify()

    def device_in_use(self, worker: Worker) -> str:
        """By the worker's own account. Empty while one that was given a GPU gets ready."""
        # RLlib trains in a process of its own, and fails without the GPU that it was told to use.
        is_rllib = self.attempt.spec.stages[self.attempt.stage].needs_ray
        if worker.gpu and (worker.is_on_gpu or is_rllib):
            return worker.gpu.name
        return "" if worker.gpu and not self.attempt.steps_per_second else "cpu"

    def assignment(self, worker: Worker, weights_url: str) -> workers_pb2.Assignment:
        attempt, leader = self.attempt, self.leader
        fields: dict[str, Any] = vars(attempt.order) | {
            "attempt": workers_pb2.AttemptId(task=attempt.task_id, number=attempt.number),
            "job_id": attempt.job.id,
            "stage": attempt.stage,
            "stop": worker is leader and self.stop_by is not None,
        }
        if attempt.plan:
            return workers_pb2.Assignment(**fields)
        resources = attempt.training.resources
        learners = [leader, *self.followers]
        neighbours = sum(learner.node == worker.node for learner in learners) or 1
        threads = resources.threads or max(worker.node.cpus // neighbours, 1)
        fields |= {
            "weights_url": weights_url,
            "weights_key": self.weights_key,
            "hand_over": self.hand_over,
            "learner_address": leader.address,
            "roster": self.roster,
            "checkpoint_steps": self.checkpoint_steps,
            "has_initial_policy": attempt.has_initial_policy,
            "device": "cuda" if worker.gpu else "cpu",
            "threads": worker.cores if worker in self.actors else threads,
            "learners": len(learners),
            "rank": learners.index(worker) if worker in learners else 0,
        }
        return workers_pb2.Assignment(**fields)
