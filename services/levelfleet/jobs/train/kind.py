"""A train job is one task, which queues the tasks of its evaluations as it goes."""

import json
import re
from dataclasses import replace
from functools import cache
from typing import Any, cast

from levelfleet.core.errors import SpecError
from levelfleet.core.files import write_json
from levelfleet.core.formats.policy import levels_trained_on
from levelfleet.core.formats.trials import best_of, load_trials, values_text
from levelfleet.core.layout import (
    POLICY_NAME,
    SPEC_NAME,
    SUBMITTED_NAME,
    TRIALS_NAME,
    VIDEOS_FOLDER,
)
from levelfleet.core.levels import NO_LEVELS, LevelSet
from levelfleet.core.records import Ending, TaskFiles
from levelfleet.exporting.results import Score, Summary
from levelfleet.exporting.subjects import Subject
from levelfleet.jobs.attempt import Attempt
from levelfleet.jobs.evaluate.plan import PlayPlan
from levelfleet.jobs.evaluate.planning import levels_to_play, play_plans, settings_of, starts_of
from levelfleet.jobs.evaluate.results import (
    adopt_episodes,
    record_episodes,
    stored_scores,
    write_results,
)
from levelfleet.jobs.files import JobFiles, read_if_there
from levelfleet.jobs.kind import JobKind
from levelfleet.jobs.status import JobStatus, game_returns_in
from levelfleet.jobs.train.forking import fork_training
from levelfleet.jobs.train.spec import TAKE_VALUES, TrainSpec
from levelfleet.jobs.train.training import Training, ended_as, saved_state
from levelfleet.spec.envs import is_several_games
from levelfleet.spec.held_out import seen_levels
from levelfleet.spec.job import stored_spec
from levelfleet.spec.training import VALIDATION_SUITE, TrainingSpec
from levelfleet.store.folders import share
from levelfleet.store.history import History
from levelfleet.store.inputs import policy_header
from levelfleet.store.jobs import StoredJob

_TUNED_SPEC = "inputs/tuned.json"


class Train(Training):
    def plan(self) -> None:
        if not (source_id := self.spec.tuned_by):
            return super().plan()
        if (state := (source := self.job.store.job(source_id))["state"]) != "succeeded":
            raise SpecError(f"tuned_by: job {source_id} is {state}; resume it first")
        best = best_of(load_trials((source.folder / TRIALS_NAME).read_bytes()))
        assert best
        plan = {"values": best.values, "tuned_on": source.spec.to_dict()["tuned_on"]}
        self.job.add_task(TAKE_VALUES, json.dumps(plan | {"output": _TUNED_SPEC}))

    def _take_values(self, attempt: Attempt) -> str:
        """From here on it is a plain train job."""
        job, folder, source_id = self.job, self.job.folder, self.spec.tuned_by
        tuned = stored_spec(json.loads((folder / _TUNED_SPEC).read_bytes()))
        luck = cast(TrainSpec, self.spec).shared_luck(job.store.source_spec)
        job.replace_spec(tuned)
        job.warn(*luck, *tuned.warnings(), *tuned.check_sources(job.store.source_spec))
        Train(job).plan()
        if job["cancelling"]:
            job.tasks.set_all("cancelled", among="queued")
        write_json(folder / SUBMITTED_NAME, attempt.spec.to_dict())
        write_json(folder / SPEC_NAME, tuned.to_dict())
        values = values_text(json.loads(attempt.plan)["values"])
        return f"takes {values} from job {source_id}"

    def prepare(self, attempt: Attempt) -> None:
        if attempt.stage == TAKE_VALUES:
            plan = json.loads(attempt.plan) | {"spec": self.spec.to_dict()}
            attempt.order = replace(attempt.order, plan=json.dumps(plan))
        elif not attempt.plan:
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
                self._write_scores()

    def save(self, attempt: Attempt, steps: int, files: TaskFiles) -> None:
        if attempt.plan:
            return JobKind.save(self, attempt, steps, files)
        policy = History(self.job.folder).stamp(self.spec, files.policy)
        with self.job.store.transaction():
            super().save(attempt, steps, files._replace(policy=policy))
            if self.spec.keeps_policy(steps) and not files.experience:
                self._plan_evaluation(steps)

    def conclude(self, attempt: Attempt, ending: Ending) -> str:
        if attempt.stage == TAKE_VALUES:
            return self._take_values(attempt)
        if attempt.stage == "play":
            if record_episodes(attempt, ending):
                self._write_scores()
            return f"played {len(ending.episodes):,} episodes"
        if attempt.plan:
            return super().conclude(attempt, ending)
        self._plan_evaluation(attempt.steps)
        self._write_scores()  # its last policy may have its scores already
        why = f" ({ending.reason})" if ending.cap not in ("", "steps") else ""
        return f"trained after {attempt.steps:,} steps{why}"

    def _plan_evaluation(self, steps: int, is_newest: bool = True) -> None:
        """Queues the suites for the policy that has just been saved, unless they are queued."""
        job, spec = self.job, self.spec
        if not (options := spec.evaluation) or job.tasks.first(stage="play", policy_steps=steps):
            return
        folder = job.task_folder()
        if is_newest:
            share(folder.policy, folder.kept_policy(steps))
        policy = str(folder.kept_policy(steps).relative_to(job.folder))
        trained, settings = spec.trained_levels(job.store.source_spec), settings_of(options, seed=0)
        games = [(n, s, env) for n, s in options.suites.items() for env in s.env.per_game]
        for name, suite, env in games:
            pool, seen = env.levels, trained.get(env.id, NO_LEVELS)
            if suite.on_training_levels:
                so_far = spec.envs[: spec.phase_at(steps - 1) + 1]
                pool = next((e.levels for e in reversed(so_far) if env.id in e.ids), pool)
                if not spec.algorithm.learns_from_its_envs:
                    pool = spec.learnt_levels(job.store.source_spec).get(env.id) or pool
            starts = starts_of(
                levels_to_play(env, pool, seen, options, 0, suite.on_training_levels), options
            )
            whole = PlayPlan(env.fields_but_levels(), policy, settings, starts, suite=name)
            for plan in play_plans(whole, env, seen_levels(env, trained, spec.envs)):
                job.add_task("play", plan.dumps(), policy_steps=steps)
            if options.video:
                game = re.sub(r"[^\w-]", "-", f"-{env.game}") * suite.env.has_several_games
                output = f"{VIDEOS_FOLDER}/{name}{game}-step-{steps:012}.mp4"
                plan = replace(whole, starts=starts[:1], output=output)
                job.add_task("film", plan.dumps(), policy_steps=steps)

    def _write_scores(self) -> None:
        if evaluation := self.spec.evaluation:
            suites = {name: suite.env for name, suite in evaluation.suites.items()}
            write_results(self.job, suites, self.spec.env, self._summarise)

    def _summarise(self, scores: list[Score]) -> Summary:
        job, spec = self.job, self.spec
        training, recipe = job.tasks.first(plan=None), History(job.folder).recipe(spec)
        is_final = training["state"] == "succeeded" and scores[-1].steps == training["steps"]
        is_final &= training["cap"] != "stop_at"
        if spec.tuned_on:  # such levels count as trained on, but that is not what they are for
            scores = [_as_validation(score) for score in scores]
        return Summary(job.id, spec.method, spec.seed, recipe, scores, is_final)

    def fork(self, parent: StoredJob, steps: int | None) -> int:
        return fork_training(self.job, parent, steps)

    def adopt(self, status: JobStatus) -> None:
        job, spec, folder = self.job, self.spec, self.job.task_folder()
        if spec.tuned_by or not (status.started_at or folder.policy.exists()):
            return
        header = policy_header(folder.policy) if folder.policy.exists() else {}
        steps, columns = int(header.get("steps", 0)), ended_as(status.state, status.error)
        if status.state == "succeeded":
            is_spent = steps + spec.algorithm.steps_per_update > spec.last_step
            columns["cap"] = spec.ending_at_last_step().cap if is_spent else "time_limit"
        columns |= {"steps": status.steps, "mean_return": status.mean_return}
        job.tasks.add(spec.first_stage, **columns, **saved_state(folder, steps))
        suites = spec.evaluation.suites if spec.evaluation else {}
        for scored in adopt_episodes(job, {name: suite.env for name, suite in suites.items()}):
            job.tasks.add("play", state="succeeded", plan="{}", policy_steps=scored)
        if header:
            self._remember_sources(levels_trained_on(header))
        for kept in () if status.state == "succeeded" else folder.kept_policy_steps()[::-1]:
            self._plan_evaluation(kept, is_newest=False)

    def _remember_sources(self, seen: dict[str, LevelSet]) -> None:
        """The levels that it has not played itself came through them, and they may not be here."""
        env = self.spec.env  # a fork may drop a later phase, so the levels of those stay
        for game in env.ids if self.spec.algorithm.learns_from_its_envs else ():
            seen[game] = seen.get(game, NO_LEVELS) - env.levels
        for reference in self.spec.references():
            self.job.store.remember_absent(reference.job, {g: s for g, s in seen.items() if s})

    def resume(self, tasks: list[Any]) -> None:
        super().resume(tasks)
        self._write_scores()  # they are final no more, if it trains on

    def summary(self, totals: Any) -> dict[str, Any]:
        found = {"policy": f"{self.job.folder}/{POLICY_NAME}"} if totals["has_policy"] else {}
        return found | self._game_returns() if totals["state"] == "running" else found

    def details(self, is_child: bool) -> dict[str, Any]:
        return {"scores": stored_scores(self.job)} | self._game_returns()

    def _game_returns(self) -> dict[str, Any]:
        rows = self.job.task_folder().metrics.newest(1) if is_several_games(self.job["env"]) else []
        return game_returns_in(rows[0]) if rows else {}

    def can_show(self, level: int) -> bool:
        return (self.job.folder / POLICY_NAME).exists()

    @classmethod
    def subject(cls, job: JobFiles, spec: TrainingSpec) -> Subject:
        newest = cache(lambda: read_if_there(job, POLICY_NAME))  # one policy for a whole grid
        return Subject(f"job {job.id}", spec.env, lambda level: newest())


def _as_validation(score: Score) -> Score:
    is_validation = (score.suite, score.split) == (VALIDATION_SUITE, "train")
    return replace(score, split="validation") if is_validation else score
