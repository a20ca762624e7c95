"""Options and presets of DAAC."""

from typing import ClassVar

from levelfleet.algorithms.ppo.spec import ONE_EPOCH, PPOSpec
from levelfleet.spec.agents import (
    OWN_CRITIC,
    OWN_OPTIMISER,
    Needs,
    Presets,
    Size,
)
from levelfleet.spec.values import (
    NonNegative,
)


class DAACSpec(PPOSpec):
    """Decoupled advantage actor-critic (Raileanu and Fergus, 2021)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.daac.agent:DAAC"
    presets: ClassVar[Presets] = ONE_EPOCH
    needs: ClassVar[Needs] = OWN_CRITIC
    refuses: ClassVar[dict[str, str]] = {"drac": "parts do not reach its value network"}
    never_uses: ClassVar[dict[str, str]] = OWN_OPTIMISER

    value_epochs: Size = 9
    value_every: Size = 1
    advantage_coef: NonNegative = 0.25
