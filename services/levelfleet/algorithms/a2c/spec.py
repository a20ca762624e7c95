from typing import ClassVar

from levelfleet.spec.agents import ONE_LEVEL, AgentSpec
from levelfleet.spec.values import Fraction

_A2C = {
    "envs": 16, "rollout": 5, "learning_rate": {"start": 7e-4, "end": 0}, "entropy": 0.01,
    "gamma": 0.99, "max_grad_norm": 0.5, "reward": "normalize",
}  # fmt: skip


class A2CSpec(AgentSpec):
    """Synchronous advantage actor-critic (Mnih et al., 2016)."""

    implementation = "levelfleet.algorithms.a2c.agent:A2C"
    presets: ClassVar = {
        "procgen": _A2C | {"envs": 64},
        "atari": _A2C | {"reward": "sign"},
        "gym": _A2C | {"entropy": 0},
        "expert": ONE_LEVEL | {"rollout": 8},
    }

    gae_lambda: Fraction = 1.0
    """The λ of generalised advantage estimation: 0 trusts the values, and 1 the rewards."""
