"""A job kind from outside the package: it counts the weights of other jobs' policies."""

import json
from typing import ClassVar

from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.core.records import Ending, TaskFiles
from levelfleet.jobs.kind import JobKind
from levelfleet.spec.base import JobSpec
from levelfleet.spec.references import JobId
from levelfleet.spec.stages import Stage
from levelfleet.store.inputs import link_inputs

ENTRY_POINTS = f"[levelfleet.job_kinds]\ncensus = {__name__}:CensusSpec\n"


class CensusSpec(JobSpec):
    """Counts a policy's weights."""

    implementation: ClassVar = f"{__name__}:Census"
    sources: ClassVar = {"of": ("train",)}

    of: JobId
    """The job whose policy it takes."""
    prefixes: tuple[str, ...] = ("",)
    """A task counts the arrays whose names begin with one."""

    @property
    def stages(self):
        return {"count": Stage(f"{__name__}:count")}


class Census(JobKind[CensusSpec]):
    def plan(self):
        policy = self.job.store.job(self.spec.of).task_folder().policy
        path = link_inputs(self.job.folder, self.spec.of, {"policy": policy})["policy"]
        for number, prefix in enumerate(self.spec.prefixes):
            plan = {"policy": path, "prefix": prefix, "output": f"count-{number}.txt"}
            self.job.add_task("count", json.dumps(plan))

    def prepare(self, attempt):
        if json.loads(attempt.plan)["prefix"] == "trouble":
            raise RuntimeError("it cannot be prepared")


def count(order, records, check_stop):
    plan = json.loads(order.plan)
    weights = POLICY_FORMAT.loads(records.read_file(plan["policy"]))[1]
    total = sum(array.size for name, array in weights.items() if name.startswith(plan["prefix"]))
    records.save(0, TaskFiles(output=str(total).encode()))
    return Ending("finished")
