"""The spec of a job that records episodes."""

from typing import ClassVar

from pydantic import model_validator

from levelfleet.core.levels import ALL_LEVELS
from levelfleet.jobs.evaluate.spec import PlaySpec
from levelfleet.spec.envs import A_JOB_FOR_EACH
from levelfleet.spec.values import FieldProblem


class ReplaysSpec(PlaySpec):
    """Records the episodes of a policy, or of each level's expert."""

    implementation: ClassVar[str] = "levelfleet.jobs.replays.kind:Record"
    status_keys: ClassVar[tuple[str, ...]] = ("replays", "results", "scores")

    @model_validator(mode="after")
    def _check_levels(self) -> "ReplaysSpec":
        if self.env.has_several_games:
            raise FieldProblem("env.id", f"a replays job takes one game; {A_JOB_FOR_EACH}")
        if self.env.has_levels and self.env.levels == ALL_LEVELS:
            raise FieldProblem("env.levels", "name the levels to record, as in 0-199")
        return self
