from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from levelfleet.spec.agents import ONE_LEVEL, MinibatchSpec
from levelfleet.spec.networks import ImpoolaSpec, NetworkSpec
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import flag

PPO_PROCGEN = {
    "envs": 64, "rollout": 256, "epochs": 3, "minibatches": 8, "learning_rate": 5e-4,
    "entropy": 0.01, "gamma": 0.999, "clip_range": 0.2, "max_grad_norm": 0.5, "reward": "normalize",
}  # fmt: skip


def _off_as_zero(value: Any) -> Any:
    return 0 if flag(value) is False else value


class PPOSpec(MinibatchSpec):
    """Proximal policy optimisation (Schulman et al., 2017)."""

    implementation = "levelfleet.algorithms.ppo.agent:PPO"
    presets: ClassVar = {
        "procgen": PPO_PROCGEN,
        "atari": PPO_PROCGEN | {
            "envs": 8, "rollout": 128, "epochs": 4, "minibatches": 4, "gamma": 0.99,
            "learning_rate": {"start": 2.5e-4, "end": 0}, "clip_range": 0.1, "reward": "sign",
        },
        "gym": PPO_PROCGEN | {
            "envs": 8, "rollout": 128, "epochs": 4, "minibatches": 4, "gamma": 0.99,
            "learning_rate": {"start": 1e-3, "end": 0},
        },
        "expert": ONE_LEVEL | {"epochs": 4, "minibatches": 2},
        "continuous": {"epochs": 10, "minibatches": 8, "entropy": 0, "gamma": 0.97},
    }  # fmt: skip

    clip_range: Schedule
    """How far from 1 the ratio of an action's new and old probability may usefully move."""
    value_clip: Annotated[Schedule | None, BeforeValidator(_off_as_zero)] = None
    """How far an update may move a value. It follows `clip_range`; false or 0 is no limit."""

    @property
    def clips_values(self) -> bool:
        return not self.value_clip or max(self.value_clip.start, self.value_clip.end) > 0

    def preset_beside(self, network: NetworkSpec, family: str) -> dict[str, Any]:
        # Agents that take PPO's presets follow it here too, so that they still compare.
        is_as_ppo = family == "procgen" and self.presets is PPOSpec.presets
        if is_as_ppo and isinstance(network, ImpoolaSpec):
            return {"gamma": 0.99, "learning_rate": 7e-4 / network.width}
        return {}


ONE_EPOCH = PPOSpec.presets | {f: PPOSpec.presets[f] | {"epochs": 1} for f in ("procgen", "atari")}
