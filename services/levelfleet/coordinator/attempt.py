"""One run of a task, and what its ending means for that task."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from levelfleet.core.records import Ending
from levelfleet.spec.base import JobSpec
from levelfleet.spec.stages import Order
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.folders import TaskFolder


@dataclass
class Attempt:
    job_id: str
    task_id: int
    number: int
    level: int | None
    spec: JobSpec
    folder: TaskFolder
    stage: str
    slices: int
    """How many it has had already."""
    first_slice: float
    plan: str = ""
    """For a task that does not train: all that its worker needs to know, as JSON."""
    trained_levels: Mapping[str, str] = field(default_factory=dict)
    steps: int = 0
    steps_per_second: float = 0.0
    newest: dict[str, float] = field(default_factory=dict)
    """Its last row of metrics."""

    @property
    def training(self) -> TrainingSpec:
        assert isinstance(self.spec, TrainingSpec) and not self.plan
        return self.spec

    @property
    def order(self) -> Order:
        work = self.spec.stages[self.stage].work
        if self.plan:
            return Order(work, self.plan)
        return Order(
            work,
            spec=self.training.for_level(self.level).model_dump_json(),
            level=self.level,
            attempt=self.number,
            solution=self.solution,
            trained_levels=self.trained_levels,
            slice_seconds=self.slice_seconds,
        )

    @property
    def output(self) -> str:
        """Where a planned task's file goes, in the job's folder."""
        return json.loads(self.plan)["output"]

    @property
    def slice_seconds(self) -> float:
        return self.first_slice * 2 ** min(self.slices, 20)

    @cached_property
    def solution(self) -> bytes:
        """That of a level which is being robustified."""
        # A lost file goes as an empty document, which the workers refuse by name.
        return (self.folder.solution() or b"{}") if self.robustifies else b""

    @property
    def has_initial_policy(self) -> bool:
        return self.robustifies or self.training.init_from is not None

    @property
    def robustifies(self) -> bool:
        return self.stage == "train" != self.training.first_stage

    def consequences(self, ending: Ending) -> tuple[dict[str, Any], str, str]:
        """Of an ending that is no failure: the task's new columns, and a line for the log."""
        after = f"after {self.steps:,} steps"
        if ending.outcome == "finished" and self.plan:
            done = f"played {len(ending.episodes):,} episodes"
            done = done if ending.episodes else ending.reason or f"made {self.output}"
            return {"state": "succeeded"}, "info", done
        if ending.outcome == "finished":
            verdict = "trained" if self.level is None else "unsolved"
            message = f"{'solved' if ending.solved else verdict} {after}"
            if ending.reason and not (self.level is None and ending.reason.startswith("steps")):
                message += f" ({ending.reason})"
            results = {"solved": ending.solved, "reason": ending.reason or None}
            return {"state": "succeeded"} | results, "info", message
        if ending.outcome == "paused":
            columns = {"state": "queued", "stage": "search", "slices": self.slices + 1}
            return columns, "info", f"no route yet {after}; its next slice is longer"
        if ending.outcome == "advanced":
            # A route is distilled at once. Robustifying waits until every level has had a slice.
            slices = 1 if ending.solved else 0
            columns = {"state": "queued", "stage": ending.stage, "solved": ending.solved}
            news = "distilled, and to be robustified" if ending.solved else "found a route"
            return columns | {"slices": slices}, "info", f"{news} {after}"
        if ending.error:
            return {"state": "queued"}, "warning", ending.error
        stopped = "stopped" if self.plan else f"saved a checkpoint and stopped {after}"
        return {"state": "queued"}, "info", stopped
