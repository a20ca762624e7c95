from typing import ClassVar

from levelfleet.algorithms.ppo.spec import ONE_EPOCH, PPOSpec
from levelfleet.spec.agents import OWN_CRITIC, OWN_OPTIMISER, Size
from levelfleet.spec.values import NonNegative


class DAACSpec(PPOSpec):
    """Decoupled advantage actor-critic (Raileanu and Fergus, 2021)."""

    implementation = "levelfleet.algorithms.daac.agent:DAAC"
    presets = ONE_EPOCH
    needs = OWN_CRITIC
    refuses: ClassVar = {"drac": "parts do not reach its value network"}
    never_uses = OWN_OPTIMISER

    value_epochs: Size = 9
    """How many times the critic goes over a batch. `epochs` is the policy's."""
    value_every: Size = 1
    """The critic learns at one update in so many."""
    advantage_coef: NonNegative = 0.25
    """The weight of the loss with which the policy's network predicts advantages."""
