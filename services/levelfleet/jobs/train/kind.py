"""A train job is one task, which queues the tasks of its evaluations as it goes."""

from dataclasses import replace
from functools import cache
from typing import Any

from levelfleet.core.errors import BadInput
from levelfleet.core.layout import POLICY_NAME
from levelfleet.core.records import Ending, TaskFiles
from levelfleet.exporting.subjects import Subject
from levelfleet.jobs.attempt import Attempt
from levelfleet.jobs.evaluate.results import record_episodes, stored_scores
from levelfleet.jobs.files import JobFiles, read_if_there
from levelfleet.jobs.train.evaluations import plan_evaluation, write_scores
from levelfleet.jobs.train.training import Training, refusal_to_start_over
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.history import History


class Train(Training):
    def levels(self) -> list[None]:
        return [None]

    def lost_checkpoints(self, task: Any) -> BadInput:
        way_on = f"init_from: {self.job.id}, which starts from its policy"
        return refusal_to_start_over(f"job {self.job.id}", task, way_on)

    def prepare(self, attempt: Attempt) -> None:
        if not attempt.plan:
            super().prepare(attempt)
            trained = self.spec.trained_levels(self.job.store.source_spec)
            levels = {game: str(levels) for game, levels in trained.items()}
            attempt.order = replace(attempt.order, trained_levels=levels)

    def begin(self, attempt: Attempt, steps: int) -> None:
        super().begin(attempt, steps)
        History(self.job.folder).rewind(steps)
        if outdated := self.job.tasks.of_policies_after(steps):
            void = {"stage": "void", "state": "succeeded", "error": None, "policy_steps": None}
            with self.job.store.transaction():
                for task_id in outdated:  # the rows stay, so that no id is handed out again
                    self.job.tasks.update(task_id, **void)
                self.job.episodes.drop_after(steps)
                write_scores(self.job, self.spec)

    def save_progress(self, attempt: Attempt, steps: int, files: TaskFiles) -> None:
        policy = History(self.job.folder).stamp(self.spec, files.policy)
        super().save_progress(attempt, steps, files._replace(policy=policy))

    def conclude(self, attempt: Attempt, ending: Ending) -> str:
        if attempt.stage == "play":
            if record_episodes(attempt, ending):
                write_scores(self.job, self.spec)
            return f"played {len(ending.episodes):,} episodes"
        if attempt.plan:
            return super().conclude(attempt, ending)
        plan_evaluation(self.job, self.spec, attempt.steps)
        write_scores(self.job, self.spec)  # its last policy may have its scores already
        why = f" ({ending.reason})" if ending.cap not in ("", "steps") else ""
        return f"trained after {attempt.steps:,} steps{why}"

    def resume(self, tasks: list[Any]) -> None:
        write_scores(self.job, self.spec)  # they are final no more, if it trains on

    def summary(self, totals: Any) -> dict[str, Any]:
        return {"policy": f"{self.job.folder}/{POLICY_NAME}"} if totals["has_policy"] else {}

    def details(self, is_child: bool) -> dict[str, Any]:
        return {"scores": stored_scores(self.job)}

    @classmethod
    def subject(cls, job: JobFiles, spec: TrainingSpec) -> Subject:
        newest = cache(lambda: read_if_there(job, POLICY_NAME))  # one policy for a whole grid
        return Subject(f"job {job.id}", spec.env, lambda level: newest())
