"""The spec of a comparison."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from levelfleet.core.errors import BadInput
from levelfleet.exporting.results import INTERVALS
from levelfleet.spec.base import JobSpec
from levelfleet.spec.playing import MAIN_SUITE
from levelfleet.spec.references import JobId, Reference
from levelfleet.spec.stages import Stage
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import as_list, one_of, suggest


class CompareSpec(JobSpec):
    """Compares the final scores of methods, over their seeds and games."""

    implementation: ClassVar[str] = "levelfleet.jobs.compare.kind:Compare"
    sources: ClassVar[dict[str, tuple[str, ...]]] = {"evaluations": ("evaluate", "train")}
    runs_code: ClassVar[bool] = False
    code: ClassVar[None] = None  # type: ignore[misc]  # so it is no field
    gathers: ClassVar[bool] = True
    status_keys: ClassVar[tuple[str, ...]] = ("comparison",)

    evaluations: Annotated[
        tuple[JobId, ...], BeforeValidator(as_list), Field(min_length=1, max_length=5000)
    ]
    """The evaluate jobs, or train jobs with an `evaluation`, whose scores are compared."""
    suite: str | None = None
    """The suite to compare. It is needed where a job has several that are held out."""
    interval: Annotated[str, one_of(*INTERVALS)] = "calibrated"
    """`calibrated` allows for few seeds; `rliable` is the bootstrap that papers report."""

    @classmethod
    def resolve(cls, written: dict[str, Any]) -> JobSpec:
        return super().resolve({"name": "comparison"} | written)

    @property
    def stages(self) -> dict[str, Stage]:
        return {"compare": Stage("levelfleet.jobs.compare.work:compare_runs")}

    def needs_trust_in(self, reference: Reference) -> bool:
        return False

    def check_source(self, reference: Reference, source: JobSpec) -> None:
        if not source.has_scores:
            raise BadInput(f"{reference} has no evaluation section; name a job that evaluates it")
        suites = [MAIN_SUITE]
        if isinstance(source, TrainingSpec) and (evaluation := source.evaluation):
            suites = list(evaluation.suites)
            if not self.suite and sum(each.held_out for each in evaluation.suites.values()) > 1:
                raise BadInput(f"{reference} has several held-out suites; set suite to one of them")
        if self.suite and self.suite not in suites:
            hint = suggest(self.suite, suites)
            raise BadInput(f"{reference} has no suite {self.suite[:60]!r}; {hint}")
