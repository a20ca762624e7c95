from levelfleet.algorithms.ppo.spec import PPOSpec
from levelfleet.spec.agents import CHOOSES_LEVELS, LevelBatch, Size
from levelfleet.spec.schedules import Schedule

_ADAPTATION = {"envs": 16, "rollout": 128, "minibatches": 4}


class ReptileSpec(PPOSpec):
    """PPO on a few levels at a time, which the shared weights follow (Nichol et al., 2018)."""

    implementation = "levelfleet.algorithms.reptile.agent:Reptile"
    presets = PPOSpec.presets | {"procgen": PPOSpec.presets["procgen"] | _ADAPTATION}
    needs = CHOOSES_LEVELS
    fixed = ("inner_updates",)

    inner_updates: Size = 4
    """How many PPO updates adapt the network to one draw of levels."""
    inner_levels: Size = 1
    """How many levels are drawn at a time. All envs start afresh on them."""
    meta_rate: Schedule = Schedule(start=0.5, end=0.1)
    """The share of the way to the adapted weights that the shared ones, the job's policy, go."""

    @property
    def level_batch(self) -> LevelBatch:
        return LevelBatch(self.inner_levels, self.inner_updates)

    @property
    def steps_before_learning(self) -> int:
        return self.inner_updates * self.steps_per_update
