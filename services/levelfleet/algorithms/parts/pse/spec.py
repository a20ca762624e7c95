from typing import Annotated, Any

from pydantic import Field, model_validator

from levelfleet.spec.parts import BatchSize, Discount, PartSpec, SmallBatchSize
from levelfleet.spec.references import JobId, ReplaysSource
from levelfleet.spec.values import FieldProblem, Fraction, Positive, Whole


class PSESpec(PartSpec):
    """States of two levels should lie together where experts go on to act alike."""

    implementation = "levelfleet.algorithms.parts.pse.part:PSE"
    fixed = ("replays", "experts")
    is_discrete_only = needs_many_levels = is_always_listed = True

    replays: ReplaysSource | None = None
    """Compares recorded episodes: the id of a replays job, or the path of a replay file."""
    experts: JobId | None = None
    """Or compares episodes that the experts of this job play afresh."""
    random: bool = False
    """Or compares episodes of random actions, as a control."""
    gamma: Discount = 0.9
    """The discount of later differences between actions, in the distance between two states."""
    beta: Positive = 1.0
    """The scale of that distance: two states are alike by exp(-distance / beta)."""
    temperature: Positive = 0.5
    """Divides the cosine similarities in the contrastive loss."""
    pairs: Annotated[Whole, Field(ge=1, le=256)] = 4
    """How many pairs of episodes an update draws. Its optimiser steps take them in turn."""
    anchors: SmallBatchSize = 128
    """The most states of each episode that one optimiser step compares."""
    max_steps: BatchSize = 256
    """Longer episodes are cut to this length."""
    epsilon: Fraction = 0.05
    """The chance of a random action while `experts` play."""

    @property
    def unused(self) -> dict[str, str]:
        return {} if self.experts else {"epsilon": "only experts are played with it"}

    def check_job(self, job: Any) -> None:
        if job.env.has_several_games and not self.replays:
            raise FieldProblem("env.id", "pse plays pairs of levels in one game; give it replays")
        if self.random and len(job.env.levels) < 2:
            raise FieldProblem("env.levels", "pse compares two levels, so it needs at least two")

    @model_validator(mode="after")
    def _check_source(self) -> "PSESpec":
        if sum(map(bool, (self.replays, self.experts, self.random))) != 1:
            raise FieldProblem("", "takes one of replays: JOB, experts: JOB and random: true")
        return self
