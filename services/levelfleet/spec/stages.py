"""A task goes through stages. Each names the function that a worker runs for it."""

from typing import Literal, NamedTuple


class Stage(NamedTuple):
    work: str
    """`module:function`, from an `Order`, its `Records` and `check_stop` to an `Ending`."""
    runs_on: Literal["core", "device", "actors"] = "core"
    """One core of any node; one worker, on the job's GPU if it has one; or a learner and actors."""
    needs_ray: bool = False


TRAIN = "train"
TRAIN_STAGE = {TRAIN: Stage("levelfleet.training.in_process:train", "actors")}
