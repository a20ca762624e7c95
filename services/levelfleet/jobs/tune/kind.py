"""A tune job's trials are train jobs of its own. Each stops at a check, and is resumed or not.

Its one task decides that, and is queued again whenever a trial has stopped.
"""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any, cast

import yaml

from levelfleet.core.errors import BadInput
from levelfleet.core.files import write_atomically
from levelfleet.core.formats.trials import Trial, best_of, dump_trials, values_text
from levelfleet.core.layout import BEST_SPEC_NAME, TRIALS_NAME
from levelfleet.core.records import Ending
from levelfleet.exporting.subjects import Subject
from levelfleet.jobs.attempt import Attempt
from levelfleet.jobs.evaluate.results import stored_scores
from levelfleet.jobs.files import JobFiles, subject_of
from levelfleet.jobs.kind import JobKind, Starter
from levelfleet.jobs.status import JobStatus
from levelfleet.jobs.train.training import ended_as
from levelfleet.jobs.tune.progress import Search
from levelfleet.jobs.tune.spec import STEER, TuneSpec
from levelfleet.spec.job import stored_spec
from levelfleet.spec.training import VALIDATION_SUITE, TrainingSpec
from levelfleet.store.jobs import ENDED

_DECISIONS = "inputs/decisions.json"
_VERDICTS = ("complete", "pruned", "failed", "refused")


class Tune(JobKind[TuneSpec]):
    def plan(self) -> None:
        self.job.add_task(STEER, Search().dumps())

    @property
    def _task(self) -> Any:
        """None while it waits for other jobs."""
        return self.job.tasks.first(stage=STEER)

    @cached_property
    def _search(self) -> Search:
        return Search.loads(task["plan"]) if (task := self._task) else Search()

    def _states(self) -> dict[str | None, str]:
        return {row["id"]: row["state"] for row in self.job.child_rows()}

    def prepare(self, attempt: Attempt) -> None:
        search = replace(self._search, trials=list(map(self._updated, self._search.trials)))
        plan = search.dumps(spec=self.spec.to_dict(), output=_DECISIONS)
        attempt.order = replace(attempt.order, plan=plan)

    def _updated(self, trial: Trial) -> Trial:
        """With the outcome of its job, if that has just stopped."""
        if trial.state != "running" or not (job := self.job.store.job(str(trial.job))).has_ended:
            return trial
        spec = cast(TrainingSpec, job.spec)
        training = job.tasks.first(stage=spec.first_stage)
        trial = replace(trial, steps=training["steps"] if training else 0)
        if job["state"] != "succeeded":
            return replace(trial, state="failed", error=job["error"] or "it was cancelled")
        if (score := _score(stored_scores(job), trial.steps)) is None:
            return replace(trial, state="failed", error="its validation scores are lost")
        goes_on = training["cap"] == "stop_at"
        passed = sum(not goes_on or steps <= trial.steps for steps in self.spec.checks_of(spec))
        new = passed - len(trial.scores)  # one update may pass several checks
        return replace(
            trial,
            state="waiting" if goes_on else "complete",
            checks=trial.checks + [trial.steps] * new,
            scores=trial.scores + [score] * new,
            training_returns=trial.training_returns + [training["mean_return"] or 0.0] * new,
        )

    def steer(self, attempt: Attempt, starter: Starter) -> None:
        if self.job["cancelling"]:
            return
        output = (self.job.folder / _DECISIONS).read_bytes()
        decided, search, asked = (
            json.loads(output),
            Search.loads(output),
            Search.loads(attempt.plan),
        )
        before = {trial.number: trial.state for trial in asked.trials}
        stored = {trial.number: trial.state for trial in self._search.trials}
        for index, trial in enumerate(search.trials):
            if trial.state == "running" and before.get(trial.number) != "running":
                spec = decided["specs"].get(str(trial.number))
                search.trials[index] = trial = self._start(trial, spec, starter)
            if trial.state != stored.get(trial.number):
                self._announce(trial)
        self.job.tasks.update(attempt.task_id, plan=search.dumps())
        write_atomically(self.job.folder / TRIALS_NAME, dump_trials(search.trials).encode())
        if best := decided["best"]:
            self._write_best(best)

    def _write_best(self, fields: dict[str, Any]) -> None:
        text = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
        write_atomically(self.job.folder / BEST_SPEC_NAME, text.encode())

    def _start(self, trial: Trial, new_spec: Any, starter: Starter) -> Trial:
        try:
            with self.job.store.savepoint():
                if new_spec:
                    return replace(trial, job=starter.add_job(self.job, stored_spec(new_spec)))
                spec = cast(TrainingSpec, self.job.store.job(str(trial.job)).spec)
                stop_at = self.spec.next_stop(spec, trial.steps)
                starter.resume(str(trial.job), spec.model_copy(update={"stop_at": stop_at}))
                return trial
        except BadInput as error:
            return replace(trial, state="refused" if new_spec else "failed", error=str(error))

    def _announce(self, trial: Trial) -> None:
        if trial.state in ("pruned", "complete"):
            self.job.store.job(str(trial.job)).task_folder().drop_experience()
        if trial.scores and not trial.error:
            news = f"is {trial.state}, with {trial.score:.4g} after {trial.steps:,} steps"
        elif trial.state == "running":
            news = f"tries {values_text(trial.values)}"
        else:
            news = f"{'is ' * (trial.state == 'refused')}{trial.state}: {trial.error}"
        self.job.log("warning" if trial.error else "info", f"trial {trial.number} {news}")

    def conclude(self, attempt: Attempt, ending: Ending) -> str:
        search = self._search
        if self._has_work(self.spec) or self.job["cancelling"]:
            self._queue()
        elif not search.count("running"):
            return self._finish(search)
        return f"{search.ended} of {self.spec.trials} trials have ended"

    def _finish(self, search: Search) -> str:
        if not (best := best_of(search.trials)):
            first = min(search.trials, key=lambda trial: trial.state == "refused")
            error = f"no trial got to its end; trial {first.number}: {first.error}"
            self.job.tasks.set_all("failed", error)
            return error
        if search.started < self.spec.trials:
            why = "no other values are left" if search.is_exhausted else "most values are refused"
            self.job.warn(f"trials: it ends after {search.started} of {self.spec.trials}, as {why}")
        return f"the best is trial {best.number}, with {values_text(best.values)}"

    def notice_child(self) -> None:
        if self._task["state"] == "succeeded" and self._has_work(self.spec):
            self._queue()

    def _has_work(self, spec: TuneSpec) -> bool:
        states, trials = self._states(), self._search.trials
        has_news = any(t.state == "running" and states[t.job] in ENDED for t in trials)
        return has_news or self._search.has_room(spec) or self._search.judged(spec) != self._search

    def _queue(self) -> None:
        self.job.tasks.set_all("cancelled" if self.job["cancelling"] else "queued")

    def tasks_left(self, amended: TuneSpec) -> list[Any]:
        return super().tasks_left(amended) or [self._task] * self._has_work(amended)

    def resume(self, tasks: list[Any]) -> None:
        """Trials that failed are taken up again, as a pipeline's jobs are."""
        states, search = self._states(), self._search
        for index, trial in enumerate(search.trials):
            if trial.state == "failed" and states[trial.job] in ("failed", "cancelled"):
                search.trials[index] = replace(trial, state="running", error=None)
        if task := self._task:
            self.job.tasks.update(task["id"], plan=search.dumps())

    def adopt(self, status: JobStatus) -> None:
        with suppress(FileNotFoundError, yaml.YAMLError):
            best = yaml.safe_load((self.job.folder / BEST_SPEC_NAME).read_bytes())
            if best.pop("wandb", None) is not None:  # as an import does to every spec
                self._write_best(best)
        if not status.trials:
            return (self.job.folder / TRIALS_NAME).unlink(missing_ok=True)
        ids = dict(zip((job.id for job in status.jobs), self._states(), strict=True))
        search = Search(
            is_exhausted=status.state == "succeeded" and status.tasks < self.spec.trials
        )
        for trial in status.trials:
            is_read = trial.state == "waiting" and trial.checks[-1:] == [trial.steps]
            state = trial.state if is_read or trial.state in _VERDICTS else "running"
            number, job = len(search.trials) + 1, trial.job and ids[trial.job]
            search.trials.append(replace(trial, number=number, state=state, job=job))
        self.job.tasks.add(STEER, plan=search.dumps(), **ended_as(status.state, status.error))
        write_atomically(self.job.folder / TRIALS_NAME, dump_trials(search.trials).encode())

    def summary(self, totals: Any) -> dict[str, Any]:
        search, spec = self._search, self.spec
        trials = max(spec.trials, search.started) if search.wants_more(spec) else search.started
        found: dict[str, Any] = {
            "tasks": trials,
            "tasks_done": search.ended,
            "budget": trials * spec.budget,
        }
        if best := best_of(search.trials):
            found |= {"mean_return": best.score, "best_spec": f"{self.job.folder}/{BEST_SPEC_NAME}"}
        return found

    def details(self, is_child: bool) -> dict[str, Any]:
        rows = {row["id"]: row for row in self.job.store.totals(self.job.id)}

        def now(trial: Trial) -> Trial:
            if trial.state != "running":
                return trial
            state, steps = rows[trial.job]["state"], rows[trial.job]["steps"]
            state = "waiting" if state == "succeeded" else state  # its score is yet to be read
            return replace(trial, state=state, steps=steps, error=rows[trial.job]["error"])

        return {"trials": dump_trials(map(now, self._search.trials))}

    @classmethod
    def subject(cls, job: JobFiles, spec: TuneSpec) -> Subject:
        if not (best := job.status().best_trial):
            raise BadInput(f"job {job.id} has no complete trial yet")
        return subject_of(job.member(str(best.job)))


def _score(scores: list[dict[str, Any]], steps: int) -> float | None:
    """The mean return. Over several games, the mean of the normalised ones."""
    own = [s for s in scores if (s["suite"], s["steps"]) == (VALIDATION_SUITE, steps)]
    own = [s for s in own if s["split"] == "all"] or own
    key = "normalised" if len(own) > 1 and all(s["normalised"] is not None for s in own) else "mean"
    return fmean(score[key] for score in own) if own else None
