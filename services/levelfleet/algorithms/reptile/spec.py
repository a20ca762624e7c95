"""Options and presets of Reptile."""

from typing import ClassVar

from levelfleet.algorithms.ppo.spec import PPOSpec
from levelfleet.spec.agents import CHOOSES_LEVELS, Focus, Needs, Presets, Size
from levelfleet.spec.schedules import Schedule

_ADAPTATION = {"envs": 16, "rollout": 128, "minibatches": 4}


class ReptileSpec(PPOSpec):
    """PPO on a few levels at a time, which the shared weights follow (Nichol et al., 2018)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.reptile.agent:Reptile"
    presets: ClassVar[Presets] = PPOSpec.presets | {
        "procgen": PPOSpec.presets["procgen"] | _ADAPTATION
    }
    needs: ClassVar[Needs] = CHOOSES_LEVELS

    inner_updates: Size = 4
    inner_levels: Size = 1
    meta_rate: Schedule = Schedule(start=0.5, end=0.1)

    @property
    def focus(self) -> Focus:
        return Focus(self.inner_levels, self.inner_updates)

    @property
    def steps_before_learning(self) -> int:
        return self.inner_updates * self.steps_per_update
