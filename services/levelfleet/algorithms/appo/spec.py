from typing import Any, ClassVar

from levelfleet.algorithms.ppo.spec import PPO_PROCGEN, PPOSpec
from levelfleet.spec.agents import AsyncSpec


class APPOSpec(AsyncSpec, PPOSpec):
    """Asynchronous PPO, as in Sample Factory (Petrenko et al., 2020)."""

    implementation = "levelfleet.algorithms.appo.agent:APPO"
    presets: ClassVar = {
        "procgen": PPO_PROCGEN | {
            "batch_envs": 32, "minibatches": 8, "learning_rate": {"start": 5e-4, "end": 1e-4},
        },
        "atari": PPOSpec.presets["atari"] | {"envs": 16, "batch_envs": 8, "value_clip": 1.0},
        "gym": PPOSpec.presets["gym"] | {"envs": 16, "batch_envs": 8, "rollout": 64},
        "expert": PPOSpec.presets["expert"] | {"batch_envs": 16},
        "continuous": PPOSpec.presets["continuous"],
    }  # fmt: skip

    def network_preset(self, family: str) -> dict[str, Any]:
        return {"normalize": True} if family == "atari" else {}
