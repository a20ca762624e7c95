from typing import ClassVar

from levelfleet.algorithms.impala.spec import ASYNC_SHAPE
from levelfleet.algorithms.ppo.spec import PPO_PROCGEN, PPOSpec
from levelfleet.spec.agents import AsyncSpec


class APPOSpec(AsyncSpec, PPOSpec):
    """Asynchronous PPO, as in Sample Factory (Petrenko et al., 2020)."""

    implementation = "levelfleet.algorithms.appo.agent:APPO"
    presets: ClassVar = {
        "procgen": PPO_PROCGEN | {
            "batch_envs": 32, "minibatches": 8, "learning_rate": {"start": 5e-4, "end": 1e-4},
        },
        "atari": ASYNC_SHAPE | {
            "epochs": 1, "minibatches": 1, "learning_rate": 1e-4, "entropy": 0.003, "gamma": 0.99,
            "clip_range": 0.1, "value_clip": 1.0, "max_grad_norm": 4.0, "reward": "normalize",
        },
        "gym": PPOSpec.presets["gym"] | {"envs": 16, "batch_envs": 8, "rollout": 64},
        "expert": PPOSpec.presets["expert"] | {"batch_envs": 16},
        "continuous": PPOSpec.presets["continuous"],
    }  # fmt: skip
