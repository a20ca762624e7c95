"""What train and experts jobs share: tasks that save checkpoints, and go on from them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from levelfleet.core.errors import BadInput, SpecError
from levelfleet.core.files import write_atomically
from levelfleet.core.layout import INPUTS_INDEX, REPLAYS_FOLDER, inputs_folder
from levelfleet.core.levels import ALL_LEVELS
from levelfleet.core.records import TaskFiles
from levelfleet.jobs.attempt import Attempt
from levelfleet.jobs.evaluate.planning import link_experts
from levelfleet.jobs.kind import JobKind
from levelfleet.spec.references import UPLOAD_PREFIX, Reference
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import blame
from levelfleet.store.folders import TaskFolder, share
from levelfleet.store.inputs import link_inputs, policy_at, stored_upload
from levelfleet.store.jobs import ENDED
from levelfleet.store.origin import Origin, check_trust


class Training(JobKind[TrainingSpec]):
    @property
    def _levels(self) -> Iterable[int | None]:
        """That of each task."""
        return self.spec.env.levels if self.spec.is_per_level else [None]

    def plan(self) -> None:
        spec = self.spec
        for level in self._levels:
            self.job.tasks.add(spec.first_stage, level=level)
        for reference in spec.references():
            self._link(reference)

    def _start_from(self, reference: Reference) -> None:
        store, target = self.job.store, self.job.task_folder().initial_policy
        if reference.job.startswith(UPLOAD_PREFIX):
            return share(stored_upload(store.home, reference.job), target)
        source = store.job(reference.job)
        if reference.steps is not None:
            update = Training(source).spec.algorithm.steps_per_update
            with blame("init_from"):
                policy = policy_at(source.task_folder(), reference.steps, update)
            return write_atomically(target, policy)
        ready = {task["level"] for task in source.tasks.where(has_policy=True)}
        for level in self._levels:
            if level not in ready:
                which = "" if level is None else f" for level {level}"
                raise SpecError(f"init_from: job {source.id} has no policy{which} yet")
            self.job.task_folder(level).start_from(source.task_folder(level))

    def _link(self, reference: Reference) -> None:
        job, (field, name, _) = self.job, reference
        if field == "init_from":
            self._start_from(reference)
        elif field.endswith(".experts"):
            link_experts(job, reference, self.spec.env, ALL_LEVELS, solved_only=True)
        elif name.startswith(UPLOAD_PREFIX):
            link_inputs(job.folder, name, {"part.safetensors": stored_upload(job.store.home, name)})
        elif field.endswith(".replays"):
            if (source := job.store.job(name))["state"] != "succeeded":
                raise SpecError(f"{field}: job {name} {source['state']}; resume it first")
            parts = sorted((source.folder / REPLAYS_FOLDER).glob("part-*"))
            link_inputs(job.folder, name, {part.name: part for part in parts})

    def _link_missing(self) -> None:
        """An imported job may have come without what it takes from others."""
        for reference in self.spec.references():
            if reference.field == "init_from":
                tasks = self.job.tasks.where(plan=None, policy_steps=None, has_policy=False)
                folders = (self.job.task_folder(task["level"]) for task in tasks)
                is_missing = not all(folder.initial_policy.exists() for folder in folders)
            else:
                index = self.job.folder / inputs_folder(reference.job) / INPUTS_INDEX
                is_missing = reference.field != "reuse" and not index.exists()
            if is_missing:
                self._link_again(reference)

    def _link_again(self, reference: Reference) -> None:
        try:
            check_trust(self.job, self.spec)
            self._link(reference)
        except BadInput as error:
            raise BadInput(
                f"job {self.job.id} came without the files of its {reference.field}: {error}. "
                "Import that job, or a download of this one that was made with --checkpoints"
            ) from None

    def resume(self, tasks: list[Any]) -> None:
        if not self.job["held"]:
            self._link_missing()

    def prepare(self, attempt: Attempt) -> None:
        spec = self.spec.for_level(attempt.level).model_dump_json()
        attempt.order = replace(attempt.order, spec=spec)
        attempt.has_initial_policy = self.spec.init_from is not None

    def begin(self, attempt: Attempt, steps: int) -> None:
        """Takes the task's records back to `steps`. A repeat finishes what a crash cut short."""
        task, folder = self.job.tasks.first(id=attempt.task_id), attempt.folder
        if steps < task["checkpoint_steps"]:
            self._refuse_to_start_over(task)
        if steps < task["checkpoint_steps"] or folder.files_beyond(steps):
            aside = folder.set_aside(steps, attempt.number)
            self.job.warn(
                f"training went back to step {steps:,}; what had come after it is in {aside}"
            )
        folder.rewind(steps)
        columns: dict[str, Any] = {"steps": steps, "checkpoint_steps": steps}
        if steps < task["steps"]:
            returns = (row.get("mean_return") for row in folder.metrics.newest(1))
            columns["mean_return"] = next(returns, None)
        self.job.tasks.update(attempt.task_id, **columns)

    def save(self, attempt: Attempt, steps: int, files: TaskFiles) -> None:
        if files.experience:
            return attempt.folder.save_experience(files.experience_number, files.experience)
        attempt.folder.save(self.spec, steps, files)
        saved: dict[str, Any] = {"checkpoint_steps": steps} if files.checkpoint else {}
        saved |= {f"has_{name}": True for name in ("policy", "solution") if getattr(files, name)}
        self.job.tasks.update(attempt.task_id, **saved)

    def tasks_left(self, amended: TrainingSpec) -> list[Any]:
        left = [task for task in self.job.tasks.where() if self.has_more_to_do(task, amended)]
        for task in left:
            self._refuse_to_start_over(task)
        return left

    def has_more_to_do(self, task: Any, amended: TrainingSpec) -> bool:
        if task["state"] != "succeeded":
            return True
        if task["cap"] == "time_limit":
            return (amended.time_limit or math.inf) > (self.spec.time_limit or math.inf)
        return task["cap"] in ("steps", "stop_at") and amended.last_step > self.spec.last_step

    def has_lost_its_state(self, task: Any, start: int = 0) -> bool:
        """Whether a task that has saved its progress since `start` would have to start over."""
        folder = self.job.task_folder(task["level"])
        steps = task["checkpoint_steps"]
        return steps > start and (folder.is_pruned(steps) or not folder.has_whole_checkpoint())

    def _refuse_to_start_over(self, task: Any) -> None:
        if not self.has_lost_its_state(task):
            return
        job_id, level = self.job.id, task["level"]
        whose, way_on = f"job {job_id}", f"init_from: {job_id}, which starts from its policy"
        if level is not None:
            whose, way_on = f"level {level} of {whose}", f"reuse: {job_id}, which redoes the level"
        why = "its checkpoints are missing or damaged. Put them back, or submit"
        if self.job.task_folder(level).is_pruned(steps := task["checkpoint_steps"]):
            why = "its checkpoint was pruned. Submit"
        elif Origin.read(self.job.folder).imported_from:
            why = (
                "its checkpoints are missing or damaged. Import a download that was made with "
                "--checkpoints, or submit"
            )
        raise BadInput(
            f"{whose} cannot go on from step {steps:,}, as {why} a new job with {way_on}"
        )


def ended_as(state: str, error: str | None) -> dict[str, Any]:
    """The columns of an imported task. One that was open in its first home is cancelled."""
    return {"state": state if state in ENDED else "cancelled", "error": error}


def saved_state(folder: TaskFolder, steps: int) -> dict[str, Any]:
    """Likewise. If its checkpoints stayed behind, `steps` keeps it from starting over."""
    has_policy, has_solution = folder.policy.exists(), bool(folder.solution())
    saved = folder.checkpoint_steps() + folder.pruned_steps()
    return {
        "has_policy": has_policy,
        "has_solution": has_solution,
        "checkpoint_steps": max(saved, default=steps if has_policy or has_solution else 0),
        "attempt": folder.attempt_of_experience(),
    }
