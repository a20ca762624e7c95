from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from levelfleet.envs.procgen.spec import obstacle_to_rewinding
from levelfleet.spec.agents import NO_PLR, AgentSpec, KeptSteps, Size
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.parts import BatchSize
from levelfleet.spec.values import FieldProblem, NonNegative, Positive, Whole

_PROCGEN = {
    "envs": 64, "rollout": 16, "learning_rate": {"start": 1.5e-3, "end": 0}, "entropy": 0,
    "gamma": 0.95, "max_grad_norm": 5.0, "reward": "raw",
}  # fmt: skip
LABELS = {
    "targets": "(2,15)float32", "moves": "(2,15,2)float32", "goes_on": "(2,15)bool",
    "places": "(2,2)float32", "quiet": "(2,)bool",
}  # fmt: skip
"""A step has two of each: for the state that was played, and for one from the archive."""
_OWN_VIEW = "its network sees a view of its own"


class ExpertIterationSpec(AgentSpec):
    """One policy plays the training levels, and learns from a search of each state that it meets.
    Training rewinds the simulator, and the saved policy does not."""

    implementation = "levelfleet.algorithms.expert_iteration.agent:ExpertIteration"
    policy = "levelfleet.algorithms.expert_iteration.policy:ExploringPolicy"
    teacher = "levelfleet.algorithms.expert_iteration.teacher:Teacher"
    presets: ClassVar = {"procgen": _PROCGEN}
    job_defaults: ClassVar = {
        "steps": 750_000,
        "network": {"name": "egocentric"},
        "resources": {
            "shard_size": 4
        },  # search is most of the work, so many actors should share it
    }
    needs = NO_PLR | {
        "env.frame_stack": (1, "a state from its archive has no past"),
        "network.core": (None, "it learns from single states"),
        "network.critic": ("shared", "it learns no values"),
        "network.center": (False, _OWN_VIEW),
        "network.normalize": (False, _OWN_VIEW),
    }
    refuses: ClassVar = {
        **dict.fromkeys(("parts", "losses", "bonuses"), _OWN_VIEW),
        "epsilon": "it explores by its temperature",
    }
    never_uses = dict.fromkeys(
        ("entropy", "value_coef", "reward", "reward_scale", "novelty", "bootstrap_time_limits"),
        "it learns from the search alone",
    )
    acting_options = ("temperature", "revisit_cost")
    columns = LABELS | {"archived_frames": "(64,64,3)uint8"}

    minibatches: Size = 32
    """How many optimiser steps each batch of new steps is followed by."""
    batch: BatchSize = 128
    """How many labelled states an optimiser step learns from."""
    capacity: Annotated[Whole, Field(ge=1, le=10**8)] = 200_000
    """How many labelled states it keeps. The oldest give way."""
    temperature: Positive = 0.2
    """Divides the policy's logits when it plays."""
    revisit_cost: NonNegative = 10.0
    """What an action's logit loses for each earlier visit to the place where it would lead."""
    cells: Annotated[Whole, Field(ge=1, le=100_000)] = 1000
    """The most cells in a level's graph, which gives distances to completing the level."""
    archive: bool = True
    """With each step that is played, it also labels a state from the level's graph."""
    playouts: Annotated[Whole, Field(ge=1, le=64)] = 2
    """How many random futures are tried after each action, unless the level is quiet."""
    horizon: Annotated[Whole, Field(ge=1, le=256)] = 20
    """How many steps a playout takes."""
    death_cost: NonNegative = 2.0
    """What a playout loses if it ends the episode and does not complete the level."""
    softness: Positive = 0.15
    """An action whose playouts earn so much more is e times as likely in the label."""
    augment: bool = True
    """Trains on mirrored and recoloured views, and on turned ones where the level is quiet."""

    @classmethod
    def obstacle(cls, env: EnvSpec, expert: bool) -> str | None:
        if expert:
            return "learns one policy from many levels, and makes no experts"
        return obstacle_to_rewinding(env)

    def check_job(self, job: Any) -> None:
        if not job.network.is_built_in:
            raise FieldProblem("network", f"{self.name} takes only built-in ones, as {_OWN_VIEW}")

    @property
    def is_more_than_a_network(self) -> bool:
        return True

    @property
    def minibatch_size(self) -> int:
        return self.batch

    def kept_steps(self, frame_stack: int) -> KeptSteps:
        return KeptSteps("capacity", self.capacity)

    @model_validator(mode="after")
    def _check_capacity(self) -> "ExpertIterationSpec":
        if self.capacity < (new := 2 * self.steps_per_update):
            raise FieldProblem("capacity", f"must hold the {new:,} states that an update may add")
        return self
