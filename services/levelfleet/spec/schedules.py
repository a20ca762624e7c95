"""Hyperparameters that may change over a job's budget."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, model_serializer, model_validator

from levelfleet.spec.values import NonNegative, Real, Section, one_of, real_number


class Schedule(Section):
    """A value that changes as a job's steps are spent. A plain number stays constant."""

    start: NonNegative
    """The value at the first step."""
    end: NonNegative
    """The value from the end of the change on."""
    shape: Annotated[str, one_of("linear", "cosine")] = "linear"
    """The curve between the two."""
    over: Annotated[Real, Field(gt=0, le=1)] = 1.0
    """The share of the budget that the change takes. A resume with more steps stretches it."""

    @model_validator(mode="wrap")
    @classmethod
    def _accept_constant(cls, data: Any, validate: Any) -> Any:
        if not isinstance(data, Mapping | Schedule):
            if (value := real_number(data)) < 0:
                raise ValueError(f"must not be negative, but is {data}")
            data = {"start": value, "end": value}
        return validate(data)

    @model_serializer(mode="wrap")
    def _write_constant(self, serialise: Any) -> Any:
        return self.start if self.start == self.end else serialise(self)

    def at(self, progress: float) -> float:
        """The value once `progress`, from 0 to 1, of the budget is spent."""
        moved = min(progress / self.over, 1.0)
        if self.shape == "cosine":
            moved = (1 - math.cos(math.pi * moved)) / 2
        return self.start + (self.end - self.start) * moved
