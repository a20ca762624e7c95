"""Options and presets of behaviour cloning."""

from typing import ClassVar

from pydantic import model_validator

from levelfleet.spec.agents import BONUSES, AgentSpec, Needs, Presets, Size
from levelfleet.spec.parts import CloningSpec, Samples
from levelfleet.spec.references import ReplaysSource
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import FieldProblem

_CLONING = {
    "envs": 16, "rollout": 32, "learning_rate": {"start": 1e-3, "end": 0}, "entropy": 0,
    "gamma": 0.99, "max_grad_norm": 5.0, "reward": "raw",
}  # fmt: skip


class BCSpec(AgentSpec):
    """Behaviour cloning. Its steps are samples of replays; its envs only show the return."""

    implementation: ClassVar[str] = "levelfleet.algorithms.bc.agent:BehaviourCloning"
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
