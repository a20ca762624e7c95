from typing import Annotated, ClassVar

from pydantic import Field

from levelfleet.algorithms.ppo.spec import ONE_EPOCH, PPOSpec
from levelfleet.spec.agents import OWN_CRITIC, KeptSteps, Size
from levelfleet.spec.values import NonNegative, Whole


class PPGSpec(PPOSpec):
    """Phasic policy gradient (Cobbe et al., 2021)."""

    implementation = "levelfleet.algorithms.ppg.agent:PPG"
    presets = ONE_EPOCH
    needs = OWN_CRITIC
    refuses: ClassVar = {"value_clip": "it does not clip values"}
    clips_values: ClassVar = False

    value_coef: NonNegative = 1.0
    policy_updates: Size = 32
    """How many PPO updates come before each round of auxiliary epochs."""
    aux_epochs: Annotated[Whole, Field(ge=0, le=1000)] = 6
    """How many times that round goes over the rollouts of those updates."""
    aux_rollouts: Size = 4
    """How many rollouts make one of its minibatches."""
    clone_coef: NonNegative = 1.0
    """The weight of the KL that holds the policy in place meanwhile."""

    def kept_steps(self, frame_stack: int) -> KeptSteps:
        return KeptSteps("policy_updates", self.policy_updates * self.steps_per_update)
