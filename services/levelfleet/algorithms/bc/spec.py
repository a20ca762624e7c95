from typing import ClassVar

from pydantic import model_validator

from levelfleet.algorithms.parts.bc.spec import CloningSpec
from levelfleet.spec.agents import NO_PLR, AgentSpec, Size
from levelfleet.spec.own_parts import ESTIMATES, FROM_ROLLOUTS
from levelfleet.spec.parts import BatchSize, PartSpec
from levelfleet.spec.references import ReplaysSource
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import FieldProblem

_CLONING = {
    "envs": 16, "rollout": 32, "learning_rate": {"start": 1e-3, "end": 0}, "entropy": 0,
    "gamma": 0.99, "max_grad_norm": 5.0, "reward": "raw",
}  # fmt: skip


class BCSpec(AgentSpec):
    """Behaviour cloning. Its steps are samples of replays; its envs only show the return."""

    implementation = "levelfleet.algorithms.bc.agent:BehaviourCloning"
    presets = dict.fromkeys(("procgen", "atari", "gym"), _CLONING)
    job_defaults: ClassVar = {"steps": 1_000_000}
    needs = NO_PLR
    fixed = ("replays",)
    refuses: ClassVar = {"bonuses": "it does not learn from rewards"}
    lacks = dict.fromkeys((*FROM_ROLLOUTS, *ESTIMATES), "it learns from replays")
    never_uses = dict.fromkeys(
        ("value_coef", "reward", "reward_scale", "novelty", "bootstrap_time_limits"),
        "it does not learn from rewards",
    )
    learns_from_its_envs = False

    replays: ReplaysSource
    """The episodes to imitate: the id of a replays job, or the path of a replay file."""
    batch: BatchSize = 256
    """How many recorded steps each optimiser step learns from."""
    minibatches: Size = 32
    """How many optimiser steps an update takes."""

    @property
    def parts(self) -> dict[str, PartSpec]:
        weight = Schedule(start=1, end=1)
        cloning = CloningSpec(replays=self.replays, weight=weight, batch=self.batch)
        return {"bc": cloning, **super().parts}

    @property
    def unused(self) -> dict[str, str]:
        discounts = "bisimulation" in self.parts
        return super().unused | ({} if discounts else {"gamma": "it discounts nothing"})

    @property
    def minibatch_size(self) -> int:
        return self.batch

    @property
    def steps_per_update(self) -> int:
        return self.minibatches * self.batch

    @model_validator(mode="after")
    def _check_parts(self) -> "BCSpec":
        if "bc" in super().parts:
            raise FieldProblem("bc", "is how another agent clones; here, write replays and batch")
        return self
