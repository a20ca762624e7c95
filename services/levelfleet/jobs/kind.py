"""What the coordinator asks of a kind of job."""

import json
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar, cast

from levelfleet.core.errors import BadInput
from levelfleet.core.files import write_atomically
from levelfleet.core.records import Ending, TaskFiles
from levelfleet.exporting.subjects import Subject
from levelfleet.jobs.attempt import Attempt
from levelfleet.jobs.files import JobFiles
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.base import JobSpec, job_kind
from levelfleet.spec.registry import implementation, names
from levelfleet.store.disk import check_room
from levelfleet.store.jobs import StoredJob

SpecT = TypeVar("SpecT", bound=JobSpec)
_MOST_TASKS = 100_000
ADOPTED = "adopted"
"""The stage of a task that was done in another home."""


class Starter(Protocol):
    """How a job starts jobs of its own. Both raise `BadInput` for one that cannot run."""

    def add_job(self, parent: StoredJob, spec: JobSpec) -> str: ...

    def resume(self, job_id: str, spec: JobSpec) -> None: ...


class JobKind(Generic[SpecT]):
    """A kind needs only `plan`. It is made afresh for each call, and keeps nothing between them."""

    def __init__(self, job: StoredJob) -> None:
        self.job = job

    @cached_property
    def spec(self) -> SpecT:
        return cast(SpecT, self.job.spec)

    def plan(self) -> None:
        """Adds its tasks with `job.add_task`, once the jobs that it names have succeeded."""

    def prepare(self, attempt: Attempt) -> None:
        """May add to the attempt's order, just before a worker gets it."""

    def begin(self, attempt: Attempt, steps: int) -> None:
        """The attempt goes on from the checkpoint of `steps`."""

    def save(self, attempt: Attempt, steps: int, files: TaskFiles) -> None:
        """By default, `files.output` goes to the path that the plan has under `output`."""
        check_room(self.job.folder, len(files.output))
        write_atomically(self.job.folder / json.loads(attempt.plan)["output"], files.output)

    def steer(self, attempt: Attempt, starter: Starter) -> None:
        """May start or resume jobs of its own, just before a finished attempt is concluded."""

    def notice_child(self) -> None:
        """One of its own jobs has ended. It may queue a task."""

    def conclude(self, attempt: Attempt, ending: Ending) -> str:
        """Records an attempt that neither failed nor was stopped. Returns a line of the log."""
        output = json.loads(attempt.plan).get("output")
        return ending.reason or (f"made {output}" if output else "finished a task")

    def tidy(self, attempt: Attempt, ending: Ending) -> None:
        """Removes the files that a finished task no longer needs, once its end is on record."""

    def tasks_left(self, amended: SpecT) -> list[Any]:
        """The tasks that would run again under this spec. Raises `BadInput` if any cannot."""
        return [task for task in self.job.tasks.where() if task["state"] != "succeeded"]

    def resume(self, tasks: list[Any]) -> None:
        """Its spec has been amended, and these tasks are queued again."""

    def fork(self, parent: StoredJob, steps: int | None) -> int | None:
        """In place of `plan`: takes the parent's tasks and files. Returns the step, if any."""
        raise BadInput(
            f"job {parent.id} is of kind {parent['kind']}; only train and experts jobs have forks"
        )

    def adopt(self, status: JobStatus) -> None:
        """In place of `plan`: adds the tasks that an imported job had, none of them open.

        If it adds none, as by default for an unfinished job, a resume begins with `plan`.
        """
        if status.state == "succeeded" and not status.jobs:
            for steps in (status.steps, *[0] * (min(status.tasks, _MOST_TASKS) - 1)):
                self.job.tasks.add(ADOPTED, state="succeeded", steps=steps)

    def summary(self, totals: Any) -> dict[str, Any]:
        """Its own fields of a `JobStatus` in a list of jobs. `totals` has sums over its tasks."""
        return {}

    def details(self, is_child: bool) -> dict[str, Any]:
        """The fields that can be long. In its pipeline's status, it leaves out lists by level."""
        return {}

    def write_outcome(self) -> None:
        """Adds to the folder of a job that has just ended."""

    def can_show(self, level: int) -> bool:
        """Whether its `subject` has something to film on one of its levels. It must be quick."""
        return True

    @classmethod
    def subject(cls, job: JobFiles, spec: SpecT) -> Subject:
        """What `video`, `play` and `export` take from it. This runs in the client."""
        children = ", ".join(f"{each.id} ({each.name})" for each in job.status().jobs[:12])
        hint = f"; name one of its jobs, such as {children}" if children else ""
        raise BadInput(f"job {job.id} is a {spec.kind} job, with no policy{hint}")


def kind_class(name: str) -> type[JobKind[Any]]:
    if name not in names("job_kinds", name):
        raise BadInput(f"the plug-in of the job kind {name!r} is not installed")
    return implementation(job_kind(name).implementation)


def kind_for(job: StoredJob) -> JobKind[Any]:
    return kind_class(job["kind"])(job)
