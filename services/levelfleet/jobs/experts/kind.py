"""An experts job has a task for each level, which goes through its agent's stages."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.formats.solution import Solution
from levelfleet.core.layout import POLICY_NAME, SOLUTION_NAME, TENSORBOARD_FOLDER, task_folder_name
from levelfleet.core.records import Ending
from levelfleet.exporting.subjects import Subject
from levelfleet.exporting.tensorboard import Events
from levelfleet.jobs.attempt import Attempt
from levelfleet.jobs.files import JobFiles, read_if_there
from levelfleet.jobs.status import JobStatus
from levelfleet.jobs.train.training import Training, ended_as, saved_state
from levelfleet.spec.stages import TRAIN
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.jobs import StoredJob

_REUSED = (
    "stage", "slices", "steps", "furthest_steps", "checkpoint_steps", "has_policy", "mean_return",
    "solved", "greedy_return", "best_return", "robustness", "cpu_seconds", "has_solution",
)  # fmt: skip
_SHOWN = (
    "level", "state", "greedy_return", "steps", "error", "cpu_seconds", "reason", "best_return",
    "robustness", "stage", "solved",
)  # fmt: skip


class Experts(Training):
    def plan(self) -> None:
        super().plan()
        if self.spec.reuse:
            self._reuse(Experts(self.job.store.job(self.spec.reuse)))

    def fork(self, parent: StoredJob, steps: int | None) -> None:
        if steps is not None:
            raise BadInput(f"job {parent.id} has experts, whose levels fork where each stands now")
        for level in self._levels:
            self.job.tasks.add(self.spec.first_stage, level=level)
        Experts(parent).tasks_left(self.spec)  # refuses if a level would start over
        self._reuse(Experts(parent))

    def adopt(self, status: JobStatus) -> None:
        if not (status.started_at or any(expert.steps for expert in status.experts)):
            return
        if [expert.level for expert in status.experts] != list(self._levels):
            raise BadInput("its status and its spec have different levels")
        for expert in status.experts:
            folder = self.job.task_folder(expert.level)
            columns = {name: getattr(expert, name) for name in _SHOWN}
            columns |= ended_as(expert.state, expert.error) | saved_state(folder, expert.steps)
            for name in ("policy", "solution"):
                if getattr(expert, name) and not columns[f"has_{name}"]:
                    raise BadInput(f"the {name} of level {expert.level} is missing")
            if expert.stage not in (*self.spec.stages, TRAIN):
                raise BadInput(f"level {expert.level} is in an unknown stage")
            cap = expert.reason and expert.reason.partition(":")[0]
            self.job.tasks.add(**columns, cap=cap)
        for reference in self.spec.references():  # an expert sees only its own level
            self.job.store.remember_absent(reference.job, {})

    def _reuse(self, source: "Experts") -> None:
        job, finished = self.job, 0
        theirs = {task["level"]: task for task in source.job.tasks.where()}
        for task in job.tasks.where():
            if not (before := theirs.get(level := task["level"])):
                continue
            continues = source.has_more_to_do(before, self.spec)
            if continues and source.has_lost_its_state(before):
                text = f"its checkpoints in job {source.job.id} are lost, so it starts afresh"
                job.log("warning", text, level)
                continue
            job.task_folder(level).copy_from(source.job.task_folder(level))
            ended = {"state": "succeeded", "reason": before["reason"], "cap": before["cap"]}
            columns = {name: before[name] for name in _REUSED}
            job.tasks.update(
                task["id"], **columns | (self._reopened(before) if continues else ended)
            )
            finished += not continues
        job.log("info", f"{finished:,} levels are reused from job {source.job.id} as they are")

    def prepare(self, attempt: Attempt) -> None:
        super().prepare(attempt)
        if attempt.stage == TRAIN != self.spec.first_stage:  # it robustifies what search found
            with suppress(OSError):  # the learner will miss the file, and say so
                attempt.folder.begin_robustifying()
            # A lost file goes as an empty document, which the workers refuse by name.
            attempt.order = replace(attempt.order, solution=attempt.folder.solution() or b"{}")
            attempt.has_initial_policy = True

    def conclude(self, attempt: Attempt, ending: Ending) -> str:
        update = partial(self.job.tasks.update, attempt.task_id, solved=ending.solved)
        after = f"after {attempt.steps:,} steps"
        if ending.outcome == "paused":
            update(stage=self.spec.first_stage, slices=attempt.slices + 1)
            return f"no route yet {after}; its next slice is longer"
        if ending.outcome == "advanced":
            # A route is distilled at once. Robustifying waits until every level has had a slice.
            update(stage=ending.stage, slices=int(ending.solved))
            news = "distilled, and to be robustified" if ending.solved else "found a route"
            return f"{news} {after}"
        update()
        why = f" ({ending.reason})" if ending.reason else ""
        return f"{'solved' if ending.solved else 'unsolved'} {after}{why}"

    def tidy(self, attempt: Attempt, ending: Ending) -> None:
        is_final = ending.solved and not (ending.cap or attempt.order.solution)
        attempt.folder.prune(self.spec, keep=0 if is_final else 1)
        attempt.folder.drop_experience()

    def has_more_to_do(self, task: Any, amended: TrainingSpec) -> bool:
        if _is_distilled(task):  # asking for robustifying adds a stage, and not asking removes it
            if not (practice := amended.algorithm.robustification):
                return False
            if task["stage"] != TRAIN:
                return True
            if task["state"] == "succeeded" and not task["cap"]:
                return task["robustness"] is None or task["robustness"] < practice.target
        return super().has_more_to_do(task, amended)

    def has_lost_its_state(self, task: Any, start: int = 0) -> bool:
        if _is_distilled(task):  # robustifying starts from the distilled policy
            with suppress(TaskError):
                start = Solution.loads(self.job.task_folder(task["level"]).solution()).steps
        return super().has_lost_its_state(task, start)

    def resume(self, tasks: list[Any]) -> None:
        super().resume(tasks)
        for task in tasks:
            self.job.tasks.update(task["id"], **self._reopened(task))

    def _reopened(self, task: Any) -> dict[str, Any]:
        """A new policy has to earn its verdict."""
        return {"stage": TRAIN} if _is_distilled(task) else {"solved": False, "greedy_return": None}

    def summary(self, totals: Any) -> dict[str, Any]:
        names = {"levels": "tasks", "levels_done": "done", "levels_solved": "solved"}
        return {name: totals[total] for name, total in names.items()}

    def details(self, is_child: bool) -> dict[str, Any]:
        if is_child:
            return {}
        experts = self.job.tasks.of_levels(*_SHOWN, "has_policy", "has_solution")
        folder = str(self.job.folder)
        for expert in experts:
            own = f"{folder}/{task_folder_name(expert['level'])}"
            expert["solved"] = bool(expert["solved"])
            expert["policy"] = own + POLICY_NAME if expert.pop("has_policy") else None
            expert["solution"] = own + SOLUTION_NAME if expert.pop("has_solution") else None
        return {"experts": experts}

    def write_outcome(self) -> None:
        """One curve for the whole job, with the levels in order of their cost."""
        points, steps, solved = [], 0, 0
        for task in sorted(self.job.tasks.where(), key=lambda task: task["steps"]):
            steps, solved = steps + task["steps"], solved + task["solved"]
            values = {"charts/levels_solved": float(solved)}
            if task["greedy_return"] is not None:
                values["charts/episodic_return"] = task["greedy_return"]
            points += [(steps, time.time(), values)] if task["steps"] else []
        if points:
            Events(self.job.folder / TENSORBOARD_FOLDER).write(points)

    def can_show(self, level: int) -> bool:
        folder = self.job.task_folder(level)
        is_search = self.spec.first_stage != TRAIN  # whose checkpoints hold routes
        return folder.policy.exists() or (is_search and bool(folder.checkpoint_steps()))

    @classmethod
    def subject(cls, job: JobFiles, spec: TrainingSpec) -> Subject:
        from levelfleet.jobs.experts.best_route import best_route  # it loads Procgen

        def expert(level: int) -> bytes:
            return read_if_there(job, task_folder_name(level) + POLICY_NAME)

        return Subject(f"job {job.id}", spec.env, expert, partial(best_route, job), is_expert=True)


def _is_distilled(task: Any) -> bool:
    return task["solved"] and task["has_solution"]
