"""Auxiliary losses and bonuses, which an agent can take beside its own loss."""

from typing import Annotated

from pydantic import BeforeValidator, Field, model_validator

from levelfleet.spec.references import JobId, ReplaysSource
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import (
    FieldProblem,
    Fraction,
    NonNegative,
    Positive,
    Real,
    Section,
    Whole,
    as_list,
    one_of,
)

Samples = Annotated[Whole, Field(ge=2, le=65_536)]


class CloningSpec(Section):
    """The policy should choose as replays did."""

    replays: ReplaysSource
    weight: Schedule = Schedule(start=1.0, end=0.0)
    batch: Samples = 256


class PSESpec(Section):
    """States of two levels should lie together where experts go on to act alike."""

    replays: ReplaysSource | None = None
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
    def _check_source(self) -> "PSESpec":
        if sum(map(bool, (self.replays, self.experts, self.random))) != 1:
            raise FieldProblem("", "takes one of replays: JOB, experts: JOB and random: true")
        return self


class RNDSpec(Section):
    """A bonus for frames on which a trained network fails to match a random one."""

    weight: Schedule = Schedule(start=0.5, end=0.5)
    gamma: Annotated[Real, Field(ge=0, lt=1)] = 0.99
    batch: Samples = 512


class DIAYNSpec(Section):
    """A bonus for frames that give away which skill the policy was asked for."""

    skills: Annotated[Whole, Field(ge=2, le=256)] = 8
    weight: Schedule = Schedule(start=1.0, end=1.0)
    task_weight: NonNegative = 1.0
    gamma: Annotated[Real, Field(ge=0, lt=1)] = 0.99
    batch: Samples = 512


class CURLSpec(Section):
    """Two crops of one frame should be told from the crops of others."""

    weight: Schedule = Schedule(start=0.1, end=0.1)
    batch: Annotated[Whole, Field(ge=2, le=2048)] = 128
    momentum: Fraction = 0.95


class DrACSpec(Section):
    """The policy and the value should not change when a frame is augmented."""

    weight: Schedule = Schedule(start=0.1, end=0.1)
    augmentations: Annotated[
        tuple[Annotated[str, one_of("crop", "color")], ...],
        BeforeValidator(as_list),
        Field(min_length=1, max_length=2),
    ] = ("crop",)
    batch: Samples = 512


class ClusteringSpec(Section):
    """Short clips should fall into evenly filled clusters, and predict their neighbours."""

    weight: Schedule = Schedule(start=0.1, end=0.1)
    window: Annotated[Whole, Field(ge=1, le=64)] = 1
    mixing: Annotated[str, one_of("actions", "convolution")] = "actions"
    prototypes: Annotated[Whole, Field(ge=2, le=4096)] = 200
    temperature: Annotated[Real, Field(ge=0.01)] = 0.1
    iterations: Annotated[Whole, Field(ge=1, le=100)] = 3
    predict: Annotated[str, one_of("nothing", "nearest", "next_cluster")] = "nothing"
    neighbours: Annotated[Whole, Field(ge=1, le=64)] = 3
    clips: Annotated[Whole, Field(ge=2, le=2048)] = 128


class BisimulationSpec(Section):
    """Features should lie as far apart as their rewards and their futures do."""

    weight: Schedule = Schedule(start=0.1, end=0.1)
    batch: Annotated[Whole, Field(ge=2, le=2048)] = 128
