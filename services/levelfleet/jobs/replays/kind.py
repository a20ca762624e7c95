"""A replays job is an evaluation whose tasks also record their episodes."""

from functools import cache
from typing import Any

from levelfleet.core.errors import BadInput
from levelfleet.core.layout import REPLAYS_FOLDER
from levelfleet.envs.replays import Replays
from levelfleet.exporting.subjects import Subject
from levelfleet.jobs.evaluate.kind import Evaluate
from levelfleet.jobs.evaluate.spec import PlaySpec
from levelfleet.jobs.files import JobFiles
from levelfleet.jobs.status import JobStatus


class Record(Evaluate):
    plays_unsolved_experts = False

    def output(self, number: int) -> str:
        return f"{REPLAYS_FOLDER}/part-{number:06}.safetensors"

    def adopt(self, status: JobStatus) -> None:
        super().adopt(status)
        for name in map(self.output, range(status.tasks if status.state == "succeeded" else 0)):
            if not (self.job.folder / name).exists():
                raise BadInput(f"its {name} is missing")

    def summary(self, totals: Any) -> dict[str, Any]:
        found = super().summary(totals)
        return found and found | {"replays": str(self.job.folder / REPLAYS_FOLDER)}

    def can_show(self, level: int) -> bool:
        return True  # its levels are those that it has recorded

    @classmethod
    def subject(cls, job: JobFiles, spec: PlaySpec) -> Subject:
        @cache
        def replays() -> Replays:
            parts = [path for path in job.files() if path.startswith(f"{REPLAYS_FOLDER}/part-")]
            if not parts:
                raise BadInput(f"job {job.id} has recorded no replays yet")
            return Replays(map(job.read, parts))

        return Subject(f"job {job.id}", spec.env, replays=replays)
