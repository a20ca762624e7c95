from typing import Annotated

from pydantic import Field

from levelfleet.spec.parts import BonusSpec
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import NonNegative, Whole


class DIAYNSpec(BonusSpec):
    """A bonus for frames that give away which skill the policy was asked for."""

    implementation = "levelfleet.algorithms.parts.diayn.part:DIAYN"
    fixed = ("skills",)
    needs_many_levels = is_always_listed = True

    weight: Schedule = Schedule(start=1.0, end=1.0)
    skills: Annotated[Whole, Field(ge=2, le=256)] = 8
    """How many skills there are. Each episode gets one, which scales and shifts the features."""
    task_weight: NonNegative = 1.0
    """The weight of the env's own advantage. It and the bonus's are standardised apart."""

    @property
    def skill_count(self) -> int:
        return self.skills
