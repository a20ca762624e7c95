"""The spec of a pipeline."""

from typing import Any, ClassVar

from pydantic import SerializeAsAny

from levelfleet.jobs.pipeline.matrices import expand
from levelfleet.spec.base import JobSpec
from levelfleet.spec.values import blame, blame_job, check


class PipelineSpec(JobSpec):
    """Several jobs, which can take each other's output. A job with a `matrix` is one too."""

    implementation: ClassVar[str] = "levelfleet.jobs.kind:JobKind"
    gathers: ClassVar[bool] = True
    runs_code: ClassVar[bool] = False
    progress_unit: ClassVar[str] = "jobs"
    status_keys: ClassVar[tuple[str, ...]] = ("jobs",)

    jobs: dict[str, SerializeAsAny[JobSpec]]
    """Specs by name. One takes another's output by writing `$name` in place of an id."""

    @classmethod
    def resolve(cls, written: dict[str, Any]) -> JobSpec:
        stem = None
        if is_sweep := "jobs" not in written and written["kind"] != "pipeline":
            only = dict(written)
            stem = only.pop("name", None)
            labels = {"name": written.get("name", "sweep"), "tags": only.pop("tags", ())}
            written = labels | {"jobs": {"job": only}}
        header = {key: value for key, value in written.items() if key not in ("matrix", "code")}
        with blame("jobs"):
            cls.refuse_unknown_keys(header)
        jobs = expand(written, lambda key: stem if is_sweep else key)
        return check(cls, {"name": "pipeline"} | header | {"kind": "pipeline", "jobs": jobs})

    @property
    def children(self) -> dict[str, JobSpec]:
        return self.jobs

    @property
    def fixed_fields(self) -> tuple[str, ...]:
        return ("kind", "priority", "jobs")

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for job in self.jobs.values() for text in job.warnings()))

    def refuse_unused(self, accepted: JobSpec | None) -> None:
        for key, job in self.jobs.items():
            with blame_job(key):
                job.refuse_unused(accepted and accepted.children.get(key))
