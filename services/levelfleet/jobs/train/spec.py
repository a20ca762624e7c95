"""The spec of a train job: its defaults, and what it refuses."""

import json
import math
from typing import Any, ClassVar

from pydantic import model_validator

from levelfleet.core.errors import BadInput, SpecError
from levelfleet.core.levels import ALL_LEVELS
from levelfleet.jobs.evaluate.spec import (
    FREE_FOR_EXPERTS,
    PLAY_STAGE,
    PlaySpec,
    require_same_spaces,
)
from levelfleet.jobs.train.defaults import with_defaults
from levelfleet.jobs.train.pairings import check_pairings
from levelfleet.jobs.train.unused import unused_values
from levelfleet.spec.base import JobSpec, SpecOf
from levelfleet.spec.code import without_probes
from levelfleet.spec.curriculum import MAX_SCORED_LEVELS, PLRSpec
from levelfleet.spec.held_out import check_held_out
from levelfleet.spec.reading import typed
from levelfleet.spec.references import UPLOAD_PREFIX, Reference
from levelfleet.spec.stages import TRAIN, Stage
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import FieldProblem, blame, check

MAX_FRAMES_PER_UNROLL = 65_536
MAX_STEPS_PER_UPDATE = 2**22
MAX_EVALUATIONS = 1000

_FIXED_FIELDS = (
    "kind", "env", "network", "seed", "resources.shard_size", "reuse", "init_from", "sampler.name",
    "phases", "tuned_by", "tuned_on", "written", "swept",
)  # fmt: skip
TAKE_VALUES = "take_values"
_VALUES_STAGE = {TAKE_VALUES: Stage("levelfleet.jobs.train.tuned:take_values")}
_FILM_STAGE = {"film": Stage("levelfleet.jobs.train.film:film_episode")}


class TrainSpec(TrainingSpec):
    """Trains one policy on many levels."""

    implementation: ClassVar[str] = "levelfleet.jobs.train.kind:Train"
    sources: ClassVar[dict[str, tuple[str, ...]]] = {
        "reuse": ("experts",),
        "init_from": ("train", "experts"),
        "tuned_by": ("tune",),
        "algorithm.replays": ("replays",),
        "algorithm.*.replays": ("replays",),
        "algorithm.*.experts": ("experts",),
    }
    progress_unit: ClassVar[str] = "steps"
    status_keys: ClassVar[tuple[str, ...]] = ("policy", "scores")

    @classmethod
    def resolve(cls, written: dict[str, Any]) -> JobSpec:
        with blame("kind"):
            cls.refuse_unknown_keys(written)
        written = cls.keeping(written) if "tuned_by" in written else written
        return check(cls, with_defaults(written, cls.is_per_level))

    @staticmethod
    def keeping(written: dict[str, Any]) -> dict[str, Any]:
        """With the field `written`, unless it has been resolved before."""
        fields = {name: value for name, value in written.items() if name != "code"}
        text = json.dumps(typed(without_probes(fields), takes_text=True), default=str)
        return {"written": text} | written

    @property
    def stages(self) -> dict[str, Stage]:
        stages = super().stages | (PLAY_STAGE | _FILM_STAGE if self.evaluation else {})
        return stages | (_VALUES_STAGE if self.tuned_by else {})

    @model_validator(mode="after")
    def _check(self) -> "TrainSpec":
        self._check_kind()
        self.algorithm.check_job(self)
        check_pairings(self)
        self._check_sizes()
        self._check_levels()
        return self

    def _check_kind(self) -> None:
        if self.reuse:
            raise FieldProblem("reuse", "only experts jobs reuse levels; did you mean init_from?")

    def _check_sizes(self) -> None:
        agent, shard_size = self.algorithm, self.resources.shard_size
        if agent.envs % shard_size or agent.envs_per_update % shard_size:
            common = math.gcd(agent.envs, agent.envs_per_update)
            raise FieldProblem(
                "resources.shard_size", f"must divide {common}, so that envs fill whole shards"
            )
        if shard_size * agent.rollout > MAX_FRAMES_PER_UNROLL:
            raise FieldProblem(
                "algorithm.rollout",
                f"times resources.shard_size ({shard_size}) must be at most "
                f"{MAX_FRAMES_PER_UNROLL:,}; lower one of them",
            )
        if agent.envs * agent.rollout > MAX_STEPS_PER_UPDATE:
            raise FieldProblem(
                "algorithm.envs",
                f"times rollout must be at most {MAX_STEPS_PER_UPDATE:,}; lower one of them",
            )
        if self.evaluation and self.steps > MAX_EVALUATIONS * (self.evaluation.every or self.steps):
            raise FieldProblem("evaluation.every", f"gives more than {MAX_EVALUATIONS} evaluations")

    def _check_levels(self) -> None:
        for env in self.envs:
            if self.sampler.name == "round_robin" and env.levels == ALL_LEVELS:
                raise FieldProblem("sampler", "round_robin needs named levels, and not all")
            if isinstance(self.sampler, PLRSpec) and len(env.levels) > MAX_SCORED_LEVELS:
                raise FieldProblem("sampler", f"plr scores at most {MAX_SCORED_LEVELS:,} levels")

    def refuse_unused(self, accepted: JobSpec | None) -> None:
        for field, reason in unused_values(self):
            if accepted is None or self.first_difference(accepted, [field]):
                name = self.algorithm.name
                raise SpecError(f"{field}: has no effect on {name}, as {reason}; leave it out")

    def waits_for(self, reference: Reference) -> bool:
        return reference.field not in ("reuse", "init_from")

    def needs_trust_in(self, reference: Reference) -> bool:
        return reference.field != "init_from"  # which takes only weights

    def check_source(self, reference: Reference, source: TrainingSpec | PlaySpec) -> None:
        if reference.field == "tuned_by":
            return source.check_can_tune(self)  # type: ignore[union-attr]
        require_same_spaces(reference, source.env, self.env)
        if source.env.spaces.frame_shape != self.env.spaces.frame_shape:
            raise BadInput(
                f"{reference} saw the action mask as an input; set env.action_masks: false"
            )
        if reference.field == "reuse":
            paths = [path for path in source.fixed_fields if path not in ("reuse", "init_from")]
            self.require_equal(reference, source, paths, "env.levels", "network.dropout")
        elif reference.field == "init_from":
            assert isinstance(source, TrainingSpec)
            ours, theirs = self.algorithm, source.algorithm
            is_special = ours.is_more_than_a_network or theirs.is_more_than_a_network
            if is_special and ours.policy != theirs.policy:
                problem = f"a policy of {theirs.name}, which {ours.name} cannot start from"
                raise BadInput(f"{reference} has {problem}")
            source.check_will_keep(reference)
            paths = ["env.frame_stack", "env.fit_spaces", "network"]
            paths += [] if reference.job.startswith(UPLOAD_PREFIX) else ["kind"]
            paths += [f"algorithm.{option}" for option in ours.policy_options]
            paths += ["env.id"] if self.is_per_level else []
            self.require_equal(reference, source, paths, "network.dropout")
            if ours.heads[:3] != theirs.heads[:3]:
                raise BadInput(f"{reference} has other skills or macros, and so another network")
        elif reference.field.endswith(".experts"):
            self.require_equal(reference, source, ["env"], *FREE_FOR_EXPERTS)

    def check_sources(self, spec_of: SpecOf) -> list[str]:
        warnings = super().check_sources(spec_of) + self.shared_luck(spec_of)
        for name, suite in self.evaluation.suites.items() if self.evaluation else ():
            if suite.held_out:
                field, trained = f"evaluation.suites.{name}", self.trained_levels(spec_of)
                warnings += check_held_out(field, suite.env, trained, self.envs)
        return warnings

    def shared_luck(self, spec_of: SpecOf) -> list[str]:
        """A warning if it would train as its search's best trial did."""
        search = spec_of(self.tuned_by) if self.tuned_by else None
        if not isinstance(search, TrainSpec):
            return []
        return [
            f"seed: the search chose its values with {self.seed} too, so this run shares the best "
            "trial's luck; give one of them another seed"
        ] * ((search.seed, search.env.ids) == (self.seed, self.env.ids))

    def warnings(self) -> list[str]:
        found = []
        gathered = self.algorithm.steps_before_learning
        if self.steps < gathered and self.first_stage == TRAIN:
            outcome = "runs one update" if gathered <= self.budget else "ends without learning"
            found.append(
                f"steps: {self.steps:,} is less than the {gathered:,} that this agent gathers "
                f"before it first learns; the job {outcome}"
            )
        if (self.resources.actors or 0) > self.shards:
            found.append(
                f"resources.actors: there are only {self.shards} shards to share among "
                f"{self.resources.actors} actors, so at most {self.shards} are used; "
                "lower resources.shard_size for more"
            )
        found += dict.fromkeys(text for game in self.env.per_game for text in game.warnings())
        found += self.algorithm.warnings(self)
        if self.phases and self.phases[-1].at >= self.budget:
            found.append(f"phases: the last begins at {self.phases[-1].at:,}, after the job ends")
        if self.evaluation:
            tested = {g.title for s in self.evaluation.suites.values() for g in s.env.per_game}
            found += [
                f"evaluation.suites: none plays {env.title}, which a phase trains on; a suite "
                "changes the job's first env, so give it that id and mode"
                for phase in self.phases
                for env in phase.env.per_game
                if env.title not in tested
            ]
        return found + (self.evaluation.warnings() if self.evaluation else [])

    @property
    def fixed_fields(self) -> tuple[str, ...]:
        fields = (*_FIXED_FIELDS, *self.algorithm.fixed_options)
        return (*fields, "evaluation.suites") if self.evaluation else fields

    @property
    def free_in_a_fork(self) -> tuple[str, ...]:
        return () if self.is_per_level else ("seed", "phases")
