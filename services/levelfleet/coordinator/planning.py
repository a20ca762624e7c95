"""Turns a job into tasks, once the jobs that it needs have ended."""

import json
import random
from pathlib import Path
from typing import TYPE_CHECKING, Any

from levelfleet.coordinator.inheritance import inherit
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.errors import BadInput, SpecError
from levelfleet.core.files import write_atomically, write_json
from levelfleet.core.formats.layout import (
    COMPARISON_NAME,
    POLICY_NAME,
    REPLAYS_FOLDER,
    SUMMARY_NAME,
    VERSIONS_NAME,
    VIDEOS_FOLDER,
)
from levelfleet.core.formats.policy import levels_trained_on
from levelfleet.core.levels import ALL_LEVELS, NO_LEVELS, UNSEEDED, LevelSet
from levelfleet.core.versions import library_versions
from levelfleet.jobs.compare.runs import RUN_FILES
from levelfleet.jobs.compare.spec import CompareSpec
from levelfleet.jobs.evaluate.plan import PlayPlan
from levelfleet.jobs.evaluate.spec import EvaluateSpec, PlaySpec
from levelfleet.spec.base import JobSpec
from levelfleet.spec.envs import EnvSpec, stored_env, unlike_spaces
from levelfleet.spec.held_out import check_held_out, repeats_starts, seen_levels
from levelfleet.spec.playing import MAIN_SUITE, MAX_EPISODES, PlayOptions
from levelfleet.spec.references import RANDOM, UPLOAD_PREFIX, local_files
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.folders import share
from levelfleet.store.inputs import link_inputs, policy_at, policy_header, upload_path

if TYPE_CHECKING:
    from levelfleet.coordinator.lifecycle import Lifecycle

# The cut into tasks depends on the spec alone, so results do not depend on the workers.
_WANTED_TASKS = 8
_NOT_UPLOADED = "a file has to be uploaded, which Client.submit and the commands do"


class Planner:
    def __init__(self, lifecycle: "Lifecycle", job_id: str) -> None:
        self._lifecycle, self._job_id = lifecycle, job_id
        self._folder = lifecycle.jobs_folder / job_id
        self._parts = 0

    def plan(self, spec: JobSpec) -> None:
        if isinstance(spec, TrainingSpec):
            self._plan_training(spec)
        elif isinstance(spec, PlaySpec):
            self._plan_play(spec)
        elif isinstance(spec, CompareSpec):
            runs = {source: self._link_run(source) for source in spec.evaluations}
            plan = {"runs": runs, "output": COMPARISON_NAME}
            plan |= spec.model_dump(include={"suite", "interval"})
            self._add_task(stage="compare", plan=json.dumps(plan))

    def plan_evaluation(self, spec: TrainingSpec, steps: int) -> None:
        """Queues a train job's suites for the policy that it has just saved, unless they are."""
        sql = "SELECT 1 FROM tasks WHERE job_id = ? AND stage = 'play' AND policy_steps = ?"
        if not spec.evaluation or self._lifecycle.store.one(sql, self._job_id, steps):
            return
        folder, options = self._lifecycle.folder(self._job_id, None), spec.evaluation
        share(folder.policy, folder.kept_policy(steps))
        policy = str(folder.kept_policy(steps).relative_to(self._folder))
        trained = spec.trained_levels(self._lifecycle.source_spec)
        for name, suite in options.suites.items():
            pool, seen = suite.env.levels, trained.get(suite.env.id, NO_LEVELS)
            if suite.on_training_levels:
                so_far = spec.envs[: spec.phase_at(steps - 1) + 1]
                pool = next((e.levels for e in reversed(so_far) if e.id == suite.env.id), pool)
                pool = pool if spec.algorithm.learns_from_its_envs else seen or pool
            levels = _levels_to_play(suite.env, pool, seen, options, 0, suite.on_training_levels)
            settings = _settings(options, 0, is_expert=False)
            seen = seen_levels(suite.env, trained, spec.envs)
            self._add_plays(suite.env, levels, options, settings, seen, policy, steps, suite=name)
            if options.video:
                output = f"{VIDEOS_FOLDER}/{name}-step-{steps:012}.mp4"
                starts, fields = [Start(levels[0], 0)], suite.env.fields_but_levels()
                plan = PlayPlan(fields, policy, settings, starts, [], name, output=output)
                self._add_task(stage="film", plan=plan.dumps())

    def _plan_training(self, spec: TrainingSpec) -> None:
        if unsent := local_files(spec.to_dict(), spec.sources):
            raise SpecError(f"{unsent[0][0]}: {_NOT_UPLOADED}")
        for level in spec.env.levels if spec.kind == "experts" else [None]:
            self._add_task(level=level, stage=spec.first_stage)
        inherit(self._lifecycle, self._job_id, spec)
        for field, source, _ in spec.references():
            if field.endswith(".experts"):
                self._link_experts(field, source, spec.env, ALL_LEVELS, solved_only=True)
            elif source.startswith(UPLOAD_PREFIX):
                files = {"part.safetensors": upload_path(self._lifecycle.home, source)}
                link_inputs(self._folder, source, files)
            elif field.endswith(".replays"):
                job = self._lifecycle.job(source)
                if job["state"] != "succeeded":
                    raise SpecError(f"{field}: job {source} {job['state']}; resume it first")
                parts = sorted(
                    (self._lifecycle.jobs_folder / source / REPLAYS_FOLDER).glob("part-*")
                )
                link_inputs(self._folder, source, {part.name: part for part in parts})

    def _plan_play(self, spec: PlaySpec) -> None:
        write_json(self._folder / VERSIONS_NAME, library_versions())
        source = next((reference.job for reference in spec.references()), None)
        if source and self._lifecycle.job(source)["kind"] == "experts":
            return self._plan_experts(spec, source)
        policy, header = self._link_policy(spec)
        trained = levels_trained_on(header) if header else {}
        trained_in = [stored_env(header["env"])] if header else []
        is_strict = isinstance(spec, EvaluateSpec) and spec.held_out
        if is_strict and repeats_starts(spec.env, trained, trained_in):
            raise SpecError(f"held_out: every seed of {spec.env.id} repeats a training start")
        if is_strict or (isinstance(spec, EvaluateSpec) and spec.env.levels == ALL_LEVELS):
            warnings = check_held_out("env.levels", spec.env, trained, trained_in)
            self._lifecycle.warn(self._job_id, warnings)
        seen = seen_levels(spec.env, trained, trained_in)
        levels = _levels_to_play(spec.env, spec.env.levels, seen, spec, spec.seed)
        settings, steps = _settings(spec, spec.seed, is_expert=False), int(header.get("steps", 0))
        self._add_plays(spec.env, levels, spec, settings, seen, policy, steps)

    def _plan_experts(self, spec: PlaySpec, source: str) -> None:
        cross = isinstance(spec, EvaluateSpec) and spec.cross
        wanted, solved_only = ALL_LEVELS if cross else spec.env.levels, spec.kind == "replays"
        experts = self._link_experts("policy", source, spec.env, wanted, solved_only)
        settings, theirs = _settings(spec, spec.seed, is_expert=True), self._lifecycle.spec(source)
        assert isinstance(theirs, TrainingSpec)
        seen = theirs.env.levels if theirs.env.id == spec.env.id else NO_LEVELS
        shared = _levels_to_play(spec.env, spec.env.levels, seen, spec, spec.seed) if cross else []
        if len(experts) * len(shared) * spec.episodes > MAX_EPISODES:
            raise SpecError(f"cross: that is more than the limit of {MAX_EPISODES:,} episodes")
        for level, policy in experts.items():
            own = seen_levels(spec.env, {theirs.env.id: LevelSet.parse([level])}, theirs.envs)
            self._add_plays(
                spec.env, shared or [level], spec, settings, own, policy, 0, expert=level
            )

    def _link_policy(self, spec: PlaySpec) -> tuple[str, dict[str, Any]]:
        if spec.policy == RANDOM:
            return "", {}
        target = self._folder / (name := f"inputs/{POLICY_NAME}")
        try:
            self._fetch_policy(spec, target)
            header = policy_header(target)
            theirs = stored_env(header["env"])
            if reason := unlike_spaces(theirs, spec.env):
                raise BadInput(f"it is for {theirs.id}, which does not fit {spec.env.id}: {reason}")
        except BadInput as error:
            raise SpecError(f"policy: {error}") from None
        for field in ("id", "mode"):
            if (was := getattr(theirs, field, None)) != (now := getattr(spec.env, field, None)):
                text = f"policy: it was trained with env.{field}: {was}, and plays with {now}"
                self._lifecycle.warn(self._job_id, [text])
        self._check_build("policy", header, spec.env)
        return name, header

    def _check_build(self, field: str, header: dict[str, Any], env: EnvSpec) -> None:
        if (build := header.get("env_build")) != (ours := env.build):
            text = f"{field}: it was trained on {str(build)[:80]}, and here the game is {ours}"
            if build and env.other_builds:
                raise SpecError(f"{text}, which draws other pixels; {env.other_builds}")
            self._lifecycle.warn(self._job_id, [text])

    def _fetch_policy(self, spec: PlaySpec, target: Path) -> None:
        if spec.policy.startswith(UPLOAD_PREFIX):
            if not (path := upload_path(self._lifecycle.home, spec.policy)).exists():
                raise BadInput("this cluster has no such upload; give the path of the file")
            return share(path, target)
        if not spec.references():
            raise BadInput(_NOT_UPLOADED)
        ((_, source, steps),) = spec.references()
        folder, theirs = self._lifecycle.folder(source, None), self._lifecycle.spec(source)
        assert isinstance(theirs, TrainingSpec)
        if not folder.policy.exists():
            raise BadInput(f"job {source} has no policy yet")
        if steps is None:
            return share(folder.policy, target)
        write_atomically(target, policy_at(folder, steps, theirs.algorithm.steps_per_update))

    def _link_experts(
        self, field: str, source: str, env: EnvSpec, wanted: LevelSet, solved_only: bool
    ) -> dict[int, str]:
        sql = "SELECT level, solved, has_policy FROM tasks WHERE job_id = ? AND level NOTNULL"
        tasks = [task for task in self._lifecycle.store.run(sql, source) if task["level"] in wanted]
        usable = [t["level"] for t in tasks if t["has_policy"] and (t["solved"] or not solved_only)]
        lack = "unsolved" if solved_only else "without a policy"
        if not usable:
            raise SpecError(f"{field}: all of these levels of job {source} are {lack}")
        files = {f"{n}.safetensors": self._lifecycle.folder(source, n).policy for n in usable}
        self._check_build(field, policy_header(next(iter(files.values()))), env)
        experts = dict(zip(usable, link_inputs(self._folder, source, files).values(), strict=True))
        if others := {task["level"] for task in tasks} - set(usable):
            # A mean over the other levels alone would flatter the experts.
            fate = "are left out" if solved_only else "are played at random"
            text = f"{field}: levels {LevelSet.parse(others)} are {lack}, and {fate}"
            self._lifecycle.warn(self._job_id, [text])
        return (
            experts if solved_only else dict(sorted((dict.fromkeys(others, "") | experts).items()))
        )

    def _link_run(self, source: str) -> dict[str, str]:
        folder, state = self._lifecycle.jobs_folder / source, self._lifecycle.job(source)["state"]
        if state != "succeeded" or not (folder / SUMMARY_NAME).exists():
            raise SpecError(f"evaluations: job {source} has no final scores; it is {state}")
        files = {name: folder / name for name in RUN_FILES if (folder / name).exists()}
        return link_inputs(self._folder, source, files)

    def _add_plays(
        self,
        env: EnvSpec,
        levels: list[int],
        options: PlayOptions,
        settings: PlaySettings,
        seen: LevelSet,
        policy: str,
        steps: int,
        suite: str = MAIN_SUITE,
        expert: int | None = None,
    ) -> None:
        starts = [Start(level, episode) for level in levels for episode in range(options.episodes)]
        least, most = env.episodes_per_task
        size = min(max(-(-len(starts) // _WANTED_TASKS), least), most)
        fields = env.fields_but_levels()
        records = isinstance(options, PlaySpec) and options.kind == "replays"
        for begin in range(0, len(starts), size):
            portion = starts[begin : begin + size]
            played = dict.fromkeys(level for level, _ in portion)
            held_out = [level for level in played if seen != ALL_LEVELS and level not in seen]
            output = f"{REPLAYS_FOLDER}/part-{self._parts:06}.safetensors" if records else ""
            self._parts += 1
            plan = PlayPlan(fields, policy, settings, portion, held_out, suite, expert, output)
            self._add_task(stage="play", plan=plan.dumps(), policy_steps=steps)

    def _add_task(self, **columns: Any) -> None:
        if "plan" in columns and self._lifecycle.job(self._job_id)["cancelling"]:
            columns["state"] = "cancelled"
        self._lifecycle.store.insert("tasks", job_id=self._job_id, **columns)


def _settings(options: PlayOptions, seed: int, is_expert: bool) -> PlaySettings:
    greedy = is_expert if options.greedy is None else options.greedy
    adapt = options.adapt if isinstance(options, EvaluateSpec) else 0
    return PlaySettings(seed, greedy, options.epsilon, options.gamma, adapt)


def _levels_to_play(
    env: EnvSpec,
    pool: LevelSet,
    seen: LevelSet,
    options: PlayOptions,
    seed: int,
    is_sampled: bool = False,
) -> list[int]:
    """Named levels are played as they are. `all` is a sample of those that were not trained on."""
    if pool == ALL_LEVELS:
        if not env.has_levels:
            return [UNSEEDED]
        pool, is_sampled = pool if is_sampled else (pool - seen) or pool, True
    if not is_sampled or len(pool) <= options.sample:
        return list(pool)
    return sorted(pool[i] for i in random.Random(seed).sample(range(len(pool)), options.sample))
