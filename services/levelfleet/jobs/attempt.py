"""One run of a task, as the coordinator sees it."""

from dataclasses import dataclass, field

from levelfleet.spec.base import JobSpec
from levelfleet.spec.stages import Order
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.folders import TaskFolder
from levelfleet.store.jobs import StoredJob


@dataclass
class Attempt:
    job: StoredJob
    spec: JobSpec
    task_id: int
    stage: str
    order: Order
    """Without the device and the threads, which depend on where it runs."""
    slices: int = 0
    """How many it has had already."""
    has_initial_policy: bool = False
    steps: int = 0
    steps_per_second: float = 0.0
    newest: dict[str, float] = field(default_factory=dict)
    """Its last row of metrics."""

    @property
    def number(self) -> int:
        return self.order.attempt

    @property
    def level(self) -> int | None:
        return self.order.level

    @property
    def plan(self) -> str:
        return self.order.plan

    @property
    def folder(self) -> TaskFolder:
        return self.job.task_folder(self.level)

    @property
    def training(self) -> TrainingSpec:
        assert isinstance(self.spec, TrainingSpec) and not self.plan
        return self.spec

    def log(self, severity: str, message: str) -> None:
        self.job.log(severity, message, self.level)
