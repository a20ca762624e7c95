"""Plans and records a job that plays a fixed policy."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from levelfleet.code.names import acts_by_users_code
from levelfleet.core.errors import BadInput, SpecError
from levelfleet.core.files import write_atomically, write_json
from levelfleet.core.formats.policy import POLICY_FORMAT, levels_trained_on
from levelfleet.core.layout import EPISODES_NAME, POLICY_NAME, VERSIONS_NAME, inputs_folder
from levelfleet.core.levels import ALL_LEVELS, NO_LEVELS, LevelSet
from levelfleet.core.records import Ending
from levelfleet.core.versions import library_versions
from levelfleet.exporting.results import Score, Summary
from levelfleet.exporting.subjects import Subject
from levelfleet.jobs.attempt import Attempt
from levelfleet.jobs.evaluate.plan import PlayPlan
from levelfleet.jobs.evaluate.planning import (
    check_build,
    levels_to_play,
    link_experts,
    play_plans,
    settings_of,
    starts_of,
)
from levelfleet.jobs.evaluate.results import (
    adopt_episodes,
    record_episodes,
    stored_scores,
    write_results,
)
from levelfleet.jobs.evaluate.spec import EvaluateSpec, PlaySpec, require_same_spaces
from levelfleet.jobs.files import JobFiles, read_if_there
from levelfleet.jobs.kind import JobKind
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.agents import acting_with
from levelfleet.spec.envs import is_several_games, stored_env
from levelfleet.spec.held_out import check_held_out, repeats_starts, seen_levels
from levelfleet.spec.playing import MAIN_SUITE, MAX_EPISODES
from levelfleet.spec.references import RANDOM, UPLOAD_PREFIX, Reference
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.folders import share
from levelfleet.store.inputs import policy_at, policy_header, stored_upload

_OWN_POLICY = f"inputs/{POLICY_NAME}"


class Evaluate(JobKind[PlaySpec]):
    plays_unsolved_experts = True

    def plan(self) -> None:
        write_json(self.job.folder / VERSIONS_NAME, library_versions())
        for number, (plan, steps) in enumerate(self._plans()):
            plan = replace(plan, output=self.output(number))
            self.job.add_task("play", plan.dumps(), policy_steps=steps)
        self.job.update(method=self._method(self._header()))

    def output(self, number: int) -> str:
        """Where the task of this number records its episodes, if it does."""
        return ""

    def _plans(self) -> Iterator[tuple[PlayPlan, int]]:
        """Each with the step of its policy."""
        spec, env = self.spec, self.spec.env
        for reference in spec.references():
            source = self.job.store.job(reference.job).spec
            if isinstance(source, TrainingSpec) and source.is_per_level:
                yield from ((plan, 0) for plan in self._expert_plans(reference, source))
                return
        header = {} if spec.policy == RANDOM else self._link_policy()
        trained = levels_trained_on(header) if header else {}
        trained_in = [stored_env(header["env"])] if header else []
        if isinstance(spec, EvaluateSpec):
            for game in env.per_game if spec.held_out else ():
                if repeats_starts(game, trained, trained_in):
                    raise SpecError(f"held_out: every seed of {game.id} repeats a training start")
            if spec.held_out or env.levels == ALL_LEVELS:
                self.job.warn(*check_held_out("env.levels", env, trained, trained_in))
        policy, settings = _OWN_POLICY if header else "", settings_of(spec, spec.seed)
        for game in env.per_game:
            seen = seen_levels(game, trained, trained_in)
            starts = starts_of(levels_to_play(game, game.levels, seen, spec, spec.seed), spec)
            whole = PlayPlan(game.fields_but_levels(), policy, settings, starts)
            for plan in play_plans(whole, game, seen):
                yield plan, int(header.get("steps", 0))

    def _expert_plans(self, reference: Reference, source: TrainingSpec) -> Iterator[PlayPlan]:
        spec, env, shared = self.spec, self.spec.env, []
        wanted = ALL_LEVELS if spec.crosses else env.levels
        experts = link_experts(self.job, reference, env, wanted, not self.plays_unsolved_experts)
        if spec.crosses:
            seen = source.env.levels if source.env.id == env.id else NO_LEVELS
            shared = levels_to_play(env, env.levels, seen, spec, spec.seed)
        if len(experts) * len(shared) * spec.episodes > MAX_EPISODES:
            raise SpecError(f"cross: that is more than the limit of {MAX_EPISODES:,} episodes")
        fields, settings = env.fields_but_levels(), settings_of(spec, spec.seed, is_expert=True)
        for level, policy in experts.items():
            own = seen_levels(env, {source.env.id: LevelSet.parse([level])}, source.envs)
            whole = PlayPlan(fields, policy, settings, starts_of(shared or [level], spec))
            yield from play_plans(replace(whole, expert=level), env, own)

    def _link_policy(self) -> dict[str, Any]:
        """Returns its header."""
        env, target = self.spec.env, self.job.folder / _OWN_POLICY
        try:
            self._fetch_policy(target)
            theirs = stored_env((header := policy_header(target))["env"])
            require_same_spaces("it", theirs, env)
            is_upload = self.spec.policy.startswith(UPLOAD_PREFIX)
            if is_upload and acts_by_users_code(header) and not self.spec.trust_code:
                raise BadInput("it acts by code of its own; if you trust it, set trust_code: true")
        except BadInput as error:
            raise SpecError(f"policy: {error}") from None
        text = "policy: it was trained with env.{}: {}, and plays with {}"
        if others := [game for game in env.ids if game not in theirs.ids]:
            self.job.warn(text.format("id", theirs.label, ", ".join(others)))
        if (was := getattr(theirs, "mode", None)) != (now := getattr(env, "mode", None)):
            self.job.warn(text.format("mode", was, now))
        if env.spaces.mask and not theirs.spaces.mask:
            self.job.warn("policy: it was trained without action masks, and plays without them")
        check_build(self.job, "policy", header, env)
        if self.spec.acting_options:
            self._change_options(target)
        return header

    def _change_options(self, policy: Path) -> None:
        """In the job's own copy, so that its videos and exports play as its episodes did."""
        changes, (header, weights) = (
            self.spec.acting_options,
            POLICY_FORMAT.loads(policy.read_bytes()),
        )
        header["options"] = acting_with(header["options"] | {"name": header["algorithm"]}, changes)
        words = (f"{name}={header['options'][name]}" for name in sorted(changes))
        header["method"] = " ".join([header.get("method") or header["algorithm"], *words])
        write_atomically(policy, POLICY_FORMAT.dumps(header, weights))

    def _fetch_policy(self, target: Path) -> None:
        if self.spec.policy.startswith(UPLOAD_PREFIX):
            return share(stored_upload(self.job.store.home, self.spec.policy), target)
        ((_, source_id, steps),) = self.spec.references()
        source = self.job.store.job(source_id)
        folder, theirs = source.task_folder(), source.spec
        assert isinstance(theirs, TrainingSpec)
        if not folder.policy.exists():
            raise BadInput(f"job {source.id} has no policy yet")
        if steps is None:
            return share(folder.policy, target)
        write_atomically(target, policy_at(folder, steps, theirs.algorithm.steps_per_update))

    def conclude(self, attempt: Attempt, ending: Ending) -> str:
        if record_episodes(attempt, ending, is_strict=getattr(self.spec, "held_out", False)):
            write_results(self.job, {MAIN_SUITE: self.spec.env}, self.spec.env, self._summarise)
        return f"played {len(ending.episodes):,} episodes"

    def _summarise(self, scores: list[Score]) -> Summary:
        method = self._method(header := self._header())
        summary = Summary(self.job.id, method, header.get("seed"), header.get("recipe"), scores)
        return replace(summary, trained_wrappers=header.get("env", {}).get("wrappers") or [])

    def adopt(self, status: JobStatus) -> None:
        super().adopt(status)
        if status.state == "succeeded" and not adopt_episodes(
            self.job, {MAIN_SUITE: self.spec.env}
        ):
            raise BadInput(f"its {EPISODES_NAME} is missing")

    def _header(self) -> dict[str, Any]:
        """That of its policy, or of its first expert."""
        plans = (PlayPlan.loads(task["plan"]) for task in self.job.tasks.where())
        policy = next((plan.policy for plan in plans if plan.policy), "")  # a level may have none
        return policy_header(self.job.folder / policy) if policy else {}

    def _method(self, header: dict[str, Any]) -> str:
        method = str(header.get("method") or header.get("algorithm", RANDOM))
        return method + (f"+adapt{adapt}" if (adapt := getattr(self.spec, "adapt", 0)) else "")

    def summary(self, totals: Any) -> dict[str, Any]:
        has_mean = totals["state"] == "succeeded" and not is_several_games(totals["env"])
        return {"mean_return": self.job.episodes.mean_return()} if has_mean else {}

    def details(self, is_child: bool) -> dict[str, Any]:
        keys, results = ("expert", "level", "held_out", "env"), []
        for key, rows in groupby(() if is_child else self.job.episodes.rows(), itemgetter(*keys)):
            own = {"held_out": bool(key[2]), "returns": [row["return"] for row in rows]}
            results.append(dict(zip(keys, key, strict=True)) | own)
        return {"results": results, "scores": stored_scores(self.job)}

    def can_show(self, level: int) -> bool:
        paths = (_OWN_POLICY, f"{inputs_folder(self.spec.policy)}/{level}.safetensors")
        return self.spec.policy == RANDOM or any((self.job.folder / p).exists() for p in paths)

    @classmethod
    def subject(cls, job: JobFiles, spec: PlaySpec) -> Subject:
        name = f"job {job.id}"
        if spec.policy == RANDOM:
            return Subject(name, spec.env, is_random=True)
        if policy := read_if_there(job, _OWN_POLICY):
            return Subject(name, spec.env, lambda level: policy)

        def expert(level: int) -> bytes:
            return read_if_there(job, f"{inputs_folder(spec.policy)}/{level}.safetensors")

        return Subject(name, spec.env, expert, is_expert=True)
