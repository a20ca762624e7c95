"""A task goes through stages. Each names the function that a worker runs for it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from levelfleet.core.records import Ending, Records
from levelfleet.spec.registry import implementation


class Stage(NamedTuple):
    work: str
    """`module:function`, from an `Order`, its `Records` and `check_stop` to an `Ending`."""
    runs_on: Literal["core", "device", "actors"] = "core"
    """One core of any node; one worker, on the job's GPU if it has one; or a learner and actors."""
    needs_ray: bool = False


TRAIN = "train"
TRAIN_STAGE = {TRAIN: Stage("levelfleet.training.in_process:train", "actors")}


@dataclass(frozen=True)
class Order:
    """What a worker is told of one attempt, on a cluster and in a serial run alike."""

    work: str
    plan: str = ""
    """The JSON that its job kind wrote for it. A task that trains has a `spec` instead."""
    code: str = ""
    """The hash of the job's snapshot, if it has one."""
    spec: str = ""
    level: int | None = None
    attempt: int = 0
    solution: bytes = b""
    trained_levels: Mapping[str, str] = field(default_factory=dict)
    device: str = "cpu"
    threads: int = 1
    slice_seconds: float = math.inf
    """CPU seconds after which a search lets other levels have a turn."""
    hand_over: bool = False
    """Whether it should leave the stages that can use a GPU to another attempt."""

    def perform(self, records: Records, check_stop: Callable[[], None]) -> Ending:
        return implementation(self.work)(self, records, check_stop)
