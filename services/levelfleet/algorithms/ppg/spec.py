"""Options and presets of PPG."""

from typing import Annotated, ClassVar

from pydantic import Field

from levelfleet.algorithms.ppo.spec import ONE_EPOCH, PPOSpec
from levelfleet.spec.agents import (
    OWN_CRITIC,
    KeptSteps,
    Needs,
    Presets,
    Size,
)
from levelfleet.spec.values import (
    NonNegative,
    Whole,
)


class PPGSpec(PPOSpec):
    """Phasic policy gradient (Cobbe et al., 2021)."""

    implementation: ClassVar[str] = "levelfleet.algorithms.ppg.agent:PPG"
    presets: ClassVar[Presets] = ONE_EPOCH
    needs: ClassVar[Needs] = OWN_CRITIC
    refuses: ClassVar[dict[str, str]] = {"value_clip": "it does not clip values"}

    value_coef: NonNegative = 1.0
    policy_updates: Size = 32
    aux_epochs: Annotated[Whole, Field(ge=0, le=1000)] = 6
    aux_rollouts: Size = 4
    clone_coef: NonNegative = 1.0

    def kept_steps(self, frame_stack: int) -> KeptSteps:
        return KeptSteps("policy_updates", self.policy_updates * self.steps_per_update)
