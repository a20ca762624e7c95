"""Auxiliary losses, which any agent can take beside its own."""

from typing import Annotated

from pydantic import Field, model_validator

from levelfleet.spec.references import JobId
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import FieldProblem, Fraction, Positive, Real, Section, Whole

Samples = Annotated[Whole, Field(ge=2, le=65_536)]


class CloningSpec(Section):
    replays: JobId
    weight: Schedule = Schedule(start=1.0, end=0.0)
    batch: Samples = 256


class SimilaritySpec(Section):
    replays: JobId | None = None
    experts: JobId | None = None
    random: bool = False
    weight: Schedule = Schedule(start=0.1, end=0.1)
    gamma: Annotated[Real, Field(ge=0, lt=1)] = 0.9
    beta: Positive = 1.0
    temperature: Positive = 0.5
    pairs: Annotated[Whole, Field(ge=1, le=256)] = 4
    anchors: Annotated[Whole, Field(ge=2, le=2048)] = 128
    max_steps: Samples = 256
    epsilon: Fraction = 0.05

    @model_validator(mode="after")
    def _check_source(self) -> "SimilaritySpec":
        if sum(map(bool, (self.replays, self.experts, self.random))) != 1:
            raise FieldProblem("", "takes one of replays: JOB, experts: JOB and random: true")
        return self
