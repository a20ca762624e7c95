"""A running attempt and its workers, and the orders that follow from that."""

import secrets
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from levelfleet.coordinator.attempt import Attempt
from levelfleet.coordinator.pool import Worker
from levelfleet.transport.v1 import workers_pb2


@dataclass(eq=False)
class Group:
    attempt: Attempt
    leader: Worker
    """The first learner, or the one worker that searches or distils."""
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
        return [(actor if actor in present else next(stand_ins)).name for actor in self.actors]

    @property
    def workers(self) -> list[Worker]:
        return [self.leader, *self.followers, *self.actors]

    @property
    def is_starved(self) -> bool:
        return self.attempt.stage == "train" and not self.actors

    def assignment(self, worker: Worker, weights_url: str) -> workers_pb2.Assignment:
        attempt, leader = self.attempt, self.leader
        common: dict[str, Any] = {
            "attempt": workers_pb2.AttemptId(task=attempt.task_id, number=attempt.number),
            "job_id": attempt.job_id,
            "stage": attempt.stage,
            "stop": worker is leader and self.stop_by is not None,
        }
        if attempt.plan:
            return workers_pb2.Assignment(**common, plan=attempt.plan)
        resources = attempt.training.resources
        learners = [leader, *self.followers]
        neighbours = sum(learner.node == worker.node for learner in learners) or 1
        return workers_pb2.Assignment(
            **common,
            trained_levels=attempt.trained_levels,
            spec=attempt.training.for_level(attempt.level).model_dump_json(),
            level=attempt.level,
            weights_url=weights_url,
            weights_key=self.weights_key,
            slice_seconds=attempt.slice_seconds,
            hand_over=self.hand_over,
            solution=attempt.solution,
            learner_address=leader.address,
            roster=self.roster,
            checkpoint_steps=self.checkpoint_steps,
            has_initial_policy=attempt.has_initial_policy,
            device=self._device_of(worker),
            threads=resources.threads or max(worker.node.cpus // neighbours, 1),
            learners=len(learners),
            rank=learners.index(worker) if worker in learners else 0,
        )

    def _device_of(self, worker: Worker) -> str:
        resources = self.attempt.training.resources
        if worker not in self.actors:
            return resources.device if worker.has_gpu else "cpu"
        if resources.actor_device == "cpu" or not worker.node.gpus:
            return "cpu"
        # Actors share their node's GPUs, starting from the last, which learners take last.
        turn = [actor for actor in self.actors if actor.node == worker.node].index(worker)
        return f"{resources.actor_device}:{-(turn + 1) % worker.node.gpus}"
