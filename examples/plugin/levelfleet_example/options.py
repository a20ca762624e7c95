"""What specs can say. `levelfleet validate` reads this file, so it imports no torch."""

from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from levelfleet.spec.agents import AgentSpec
from levelfleet.spec.networks import NetworkSpec

_PRESET = {
    "envs": 16, "rollout": 32, "learning_rate": 3e-3, "entropy": 0, "gamma": 0.9,
    "max_grad_norm": 1.0, "reward": "normalize",
}  # fmt: skip


class AWRSpec(AgentSpec):
    """Advantage-weighted regression (Peng et al., 2019), on fresh rollouts."""

    implementation: ClassVar = "levelfleet_example.awr:AWR"
    presets: ClassVar = {"procgen": _PRESET, "atari": _PRESET, "gym": _PRESET}
    never_uses: ClassVar = {"entropy": "its loss has no such bonus"}

    temperature: PositiveFloat = 1.0
    minibatches: PositiveInt = 4


class GatedSpec(NetworkSpec):
    """One gated linear layer."""

    implementation: ClassVar = "levelfleet_example.gated:gated"

    hidden: PositiveInt = 64
