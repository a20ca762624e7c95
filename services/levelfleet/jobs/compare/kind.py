"""A comparison is one task, which reads the scores of the jobs that it names."""

import json
from typing import Any

from levelfleet.core.errors import SpecError
from levelfleet.core.layout import COMPARISON_NAME, SUMMARY_NAME
from levelfleet.jobs.compare.runs import RUN_FILES
from levelfleet.jobs.compare.spec import CompareSpec
from levelfleet.jobs.kind import JobKind
from levelfleet.store.inputs import link_inputs


class Compare(JobKind[CompareSpec]):
    def plan(self) -> None:
        runs = {source: self._link_run(source) for source in self.spec.evaluations}
        plan = self.spec.model_dump(include={"suite", "interval"})
        self.job.add_task("compare", json.dumps(plan | {"runs": runs, "output": COMPARISON_NAME}))

    def _link_run(self, source_id: str) -> dict[str, str]:
        folder, state = (source := self.job.store.job(source_id)).folder, source["state"]
        if state != "succeeded" or not (folder / SUMMARY_NAME).exists():
            raise SpecError(f"evaluations: job {source_id} has no final scores; it is {state}")
        files = {name: folder / name for name in RUN_FILES if (folder / name).exists()}
        return link_inputs(self.job.folder, source_id, files)

    def details(self, is_child: bool) -> dict[str, Any]:
        path = self.job.folder / COMPARISON_NAME
        return {"comparison": path.read_text()} if path.exists() else {}
