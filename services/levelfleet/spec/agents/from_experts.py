"""Options and presets of the agents that make experts, or copy them."""

from typing import Annotated, ClassVar

from pydantic import Field, model_validator

from levelfleet.spec.agents.base import BONUSES, PARTS, AgentSpec, Needs, Practice, Presets, Size
from levelfleet.spec.agents.policy_gradients import PPO_PROCGEN, PPOSpec
from levelfleet.spec.parts import CloningSpec, Samples
from levelfleet.spec.references import ReplaysSource
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import FieldProblem, Fraction, Whole

_CLONING = {
    "envs": 16, "rollout": 32, "learning_rate": {"start": 1e-3, "end": 0}, "entropy": 0,
    "gamma": 0.99, "max_grad_norm": 5.0, "reward": "raw",
}  # fmt: skip


class BCSpec(AgentSpec):
    """Behaviour cloning. Its steps are samples of replays; its envs only show the return."""

    implementation: ClassVar[str] = "levelfleet.algorithms.bc:BehaviourCloning"
    presets: ClassVar[Presets] = {
        "procgen": _CLONING, "atari": _CLONING, "gym": _CLONING, "expert": {},
    }  # fmt: skip

    needs: ClassVar[Needs] = {
        "sampler.name": (("uniform", "round_robin"), "plr scores levels by a value function")
    }
    refuses: ClassVar[dict[str, str]] = dict.fromkeys(BONUSES, "it does not learn from rewards")
    never_uses: ClassVar[dict[str, str]] = dict.fromkeys(
        ("value_coef", "reward", "reward_scale", "novelty", "bootstrap_time_limits"),
        "it does not learn from rewards",
    )
    learns_from_its_envs: ClassVar[bool] = False

    replays: ReplaysSource
    batch: Samples = 256
    minibatches: Size = 32

    @property
    def unused(self) -> dict[str, str]:
        return super().unused | ({} if self.bisimulation else {"gamma": "it discounts nothing"})

    @property
    def cloning(self) -> CloningSpec:
        return CloningSpec(replays=self.replays, weight=Schedule(start=1, end=1), batch=self.batch)

    @property
    def steps_per_update(self) -> int:
        return self.minibatches * self.batch

    @model_validator(mode="after")
    def _check_parts(self) -> "BCSpec":
        if self.bc:
            raise FieldProblem("bc", "is how another agent clones; here, write replays and batch")
        return self


class SearchSpec(PPOSpec):
    """Finds a route, and distils it. The options of PPO are for robustifying."""

    presets: ClassVar[Presets] = {
        "procgen": PPO_PROCGEN,
        "expert": {
            "envs": 32, "rollout": 32, "epochs": 3, "minibatches": 4, "learning_rate": 2e-4,
            "entropy": 0.01, "gamma": 0.9, "gae_lambda": 0.7, "reward": "raw",
            "reward_scale": 0.1,
        },
    }  # fmt: skip

    needs: ClassVar[Needs] = {
        "network.core": (None, "a route is distilled step by step"),
        "network.normalize": (False, "a distilled policy's input must not move"),
    }
    refuses: ClassVar[dict[str, str]] = dict.fromkeys(
        (*PARTS, "epsilon"), "it learns one route; use ppo"
    )

    refine_steps: Annotated[Whole, Field(ge=0, le=10**15)] = 100_000
    robustify: bool = False
    noise: Fraction = 0.05
    target: Fraction = 0.97

    @property
    def unused(self) -> dict[str, str]:
        options = () if self.robustify else (*PPOSpec.model_fields, "noise", "target")
        return {option: "robustify is off" for option in options if option != "name"}

    @property
    def practice(self) -> Practice | None:
        return Practice(self.noise, self.target) if self.robustify else None

    @property
    def stages(self) -> tuple[str, ...]:
        return ("search", "distil", "train") if self.robustify else ("search", "distil")
