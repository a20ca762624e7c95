"""The spec of an experts job."""

from typing import ClassVar

from levelfleet.core.levels import ALL_LEVELS
from levelfleet.jobs.train.spec import TrainSpec
from levelfleet.spec.values import FieldProblem

MAX_EXPERT_LEVELS = 100_000
_NOT_IN_AN_ID = ("@", ":", ".safetensors")


class ExpertsSpec(TrainSpec):
    """Makes one policy for each level."""

    implementation: ClassVar[str] = "levelfleet.jobs.experts.kind:Experts"
    is_per_level: ClassVar[bool] = True
    progress_unit: ClassVar[str] = "levels"
    status_keys: ClassVar[tuple[str, ...]] = ("levels", "levels_done", "levels_solved", "experts")

    def _check_kind(self) -> None:
        if len(self.env.levels) > MAX_EXPERT_LEVELS:
            count = "all" if self.env.levels == ALL_LEVELS else f"{len(self.env.levels):,}"
            raise FieldProblem(
                "env.levels",
                f"an experts job takes at most {MAX_EXPERT_LEVELS:,} levels, not {count}; "
                "name them, as in 0-9",
            )
        if self.resources.learners > 1:
            raise FieldProblem("resources.learners", "each level has one learner; leave it out")
        of_one_policy = {
            "init_from": any(mark in (self.init_from or "").lower() for mark in _NOT_IN_AN_ID),
            "sampler": self.sampler.name != "uniform",
            "phases": self.phases,
            "stop_at": self.stop_at,
            "tuned_by": self.tuned_by,
            "evaluation": self.evaluation,
            "algorithm": self.algorithm.needs_many_levels,
        }
        for field in filter(of_one_policy.get, of_one_policy):
            raise FieldProblem(field, "as written, this is for kind: train, and not for experts")

    def warnings(self) -> list[str]:
        unsolvable = (
            f"env.id: {self.env.id} may never report a level as completed; such a level "
            "trains for its whole budget and counts as unsolved"
        )
        return super().warnings() + ([] if self.env.has_levels else [unsolvable])
