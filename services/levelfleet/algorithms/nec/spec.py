from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from levelfleet.spec.agents import NO_PLR, AgentSpec, KeptSteps, Size
from levelfleet.spec.networks import Heads, Units
from levelfleet.spec.parts import BatchSize
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import FieldProblem, Fraction, Positive, Whole

Count = Annotated[Whole, Field(ge=1, le=10**9)]

_LARGE_BYTES = 100e6
_LARGEST_SHARD = 16
_PIXELS = {
    "envs": 16, "rollout": 128, "gamma": 0.99, "n_step": 100, "rows": 10_000, "key_size": 64,
    "minibatches": 8, "batch": 128, "learning_rate": 1e-6, "entropy": 0, "max_grad_norm": 10.0,
    "epsilon": {"start": 1, "end": 0.01, "over": 0.002},
}  # fmt: skip
_SMALL = _PIXELS | {
    "envs": 8, "n_step": 50, "key_size": 32, "minibatches": 16, "batch": 64,
    "learning_rate": 1e-4, "epsilon": {"start": 1, "end": 0.02, "over": 0.1},
}  # fmt: skip


class NECSpec(AgentSpec):
    """Neural Episodic Control (Pritzel et al., 2017): Q is read from tables of past returns."""

    implementation = "levelfleet.algorithms.nec.agent:NEC"
    policy = "levelfleet.algorithms.nec.policy:NECPolicy"
    presets: ClassVar = {
        "procgen": _PIXELS,
        "atari": _PIXELS,
        "gym": _SMALL,
        "expert": _SMALL | {"rows": 2000, "gamma": 0.95},
    }
    needs = NO_PLR | {
        "resources.learners": (1, "one learner writes the tables"),
        "network.core": (None, "a key stands for one observation, which carries no memory"),
        "network.critic": ("shared", "it has no critic"),
    }
    refuses: ClassVar = {"parts": "only the error of Q may move the keys that its tables hold"}
    never_uses: ClassVar = {
        "entropy": "it explores by epsilon",
        "value_coef": "the error of Q is its whole loss",
    }
    policy_options = ("rows", "key_size")
    heads: ClassVar = Heads(is_greedy=True)
    is_discrete_only = True

    epsilon: Schedule
    """The chance of a random action in training."""
    rows: Count
    """How many states each action's table holds. The one longest unused gives way."""
    key_size: Units
    """How many numbers a state's key has."""
    neighbours: Annotated[Whole, Field(ge=1, le=1024)] = 11
    """How many of a table's nearest rows a Q-value is the weighted mean of: the paper's p."""
    delta: Positive = 1e-3
    """A neighbour's weight is in proportion to 1 / (its squared distance + δ)."""
    table_rate: Fraction = 0.1
    """How far a state's value moves toward a new return, if the table has it already."""
    n_step: Size
    """How many rewards a return sums before it bootstraps. It stops at the end of a rollout."""
    minibatches: Size
    """How many optimiser steps each batch of new steps is followed by."""
    batch: BatchSize
    """How many replayed steps each optimiser step learns from."""
    capacity: Count = 100_000
    """How many steps the replay buffer holds. The oldest give way."""

    @property
    def job_defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """Few shards, as each one's step reads all of the tables."""
        size = max(size for size in range(1, _LARGEST_SHARD + 1) if self.envs % size == 0)
        return {"resources": {"shard_size": size}}

    @property
    def minibatch_size(self) -> int:
        return self.batch

    def kept_steps(self, frame_stack: int) -> KeptSteps:
        return KeptSteps("capacity", self.capacity, self.capacity * (16 * frame_stack + 24))

    def policy_bytes(self, job: Any) -> int:
        """A row is a key, its norm, a value and a digest."""
        return job.env.spaces.actions * self.rows * (4 * self.key_size + 16)

    def warnings(self, job: Any) -> list[str]:
        found = []
        if (size := self.policy_bytes(job)) > _LARGE_BYTES:
            found.append(
                f"algorithm.rows: {job.env.spaces.actions} tables of {self.rows:,} rows take "
                f"{size / 1e6:,.0f} MB, which go to the actors after every update, and into every "
                "policy file and checkpoint"
            )
        if self.n_step > self.rollout:
            found.append(
                f"algorithm.n_step: a return stops at the end of its rollout, so none sums more "
                f"than {self.rollout} rewards; raise algorithm.rollout"
            )
        return found

    @model_validator(mode="after")
    def _check_sizes(self) -> "NECSpec":
        if self.rows <= self.neighbours:
            raise FieldProblem("rows", f"must be more than neighbours, which is {self.neighbours}")
        if self.capacity < self.steps_per_update:
            raise FieldProblem("capacity", f"must hold an update's {self.steps_per_update} steps")
        return self
