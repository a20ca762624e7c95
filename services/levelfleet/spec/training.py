"""The spec of a job that trains: one policy, or an expert for each level."""

import hashlib
import json
import math
from bisect import bisect_right
from typing import Annotated

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from levelfleet.levels.sets import ALL_LEVELS, LevelSet
from levelfleet.spec.agents import AgentSpec, SearchSpec
from levelfleet.spec.base import JobSpec, Label, Seed
from levelfleet.spec.curriculum import MAX_SCORED_LEVELS, LevelReplaySpec, Phase, SamplerSpec
from levelfleet.spec.defaults import SEARCH_FRAME_STACK
from levelfleet.spec.envs import OFF_UNLESS_STORED, EnvSpec, GymSpec, ProcgenSpec
from levelfleet.spec.networks import NetworkSpec
from levelfleet.spec.pairings import check_pairings
from levelfleet.spec.playing import EvaluationSpec
from levelfleet.spec.references import JobId, replace_references
from levelfleet.spec.values import (
    FieldProblem,
    Seconds,
    Section,
    Steps,
    Whole,
    one_of,
    or_auto,
    switched,
    whole_number,
)

MAX_EXPERT_LEVELS = 100_000
MAX_FRAMES_PER_UNROLL = 65_536
MAX_STEPS_PER_UPDATE = 2**22
MAX_EVALUATIONS = 1000

Count = Annotated[Whole, Field(ge=1, le=65_536)]
CountOrAuto = Annotated[Count | None, or_auto(whole_number)]

_FIXED_FIELDS = (
    "kind", "env", "network", "seed", "algorithm.name", "algorithm.envs", "algorithm.rollout",
    "algorithm.batch_envs", "algorithm.optimizer", "resources.shard_size", "reuse", "init_from",
    "sampler.name", "phases", "algorithm.replays", "algorithm.bc.replays", "algorithm.pse.replays",
    "algorithm.pse.experts", "algorithm.macros", "algorithm.dueling", "algorithm.episodes",
    "algorithm.diayn.skills", "algorithm.clustering.window", "algorithm.clustering.mixing",
    "algorithm.clustering.prototypes", "algorithm.inner_updates", "algorithm.overlap",
)  # fmt: skip
_RECIPE = {"env", "algorithm", "network", "steps", "sampler", "phases", "init_from"}


class Resources(Section):
    actors: CountOrAuto = None
    device: Annotated[str, one_of("auto", "cpu", "cuda")] = "auto"
    actor_device: Annotated[str, one_of("auto", "cpu", "cuda")] = "auto"
    inference: Annotated[str, one_of("auto", "actor", "learner")] = "auto"
    learners: Annotated[Whole, Field(ge=1, le=256)] = 1
    threads: CountOrAuto = None
    shard_size: Count
    micro_batch: Count


class WandbSpec(Section):
    """Copies the job's metrics to Weights & Biases."""

    project: Label = "levelfleet"
    entity: Label | None = None
    mode: Annotated[str, one_of("online", "offline")] | None = None
    """By default, as $WANDB_MODE says."""


class TrainingSpec(JobSpec):
    method: Label
    """What a comparison calls it. Jobs of one method differ only in their game and seed."""
    env: SerializeAsAny[EnvSpec]
    algorithm: SerializeAsAny[AgentSpec]
    network: SerializeAsAny[NetworkSpec]
    steps: Steps
    time_limit: Seconds | None = None
    stop_when_solved: bool = True
    reuse: JobId | None = None
    init_from: JobId | None = None
    sampler: SerializeAsAny[SamplerSpec]
    phases: tuple[Phase, ...] = ()
    evaluation: EvaluationSpec | None = None
    seed: Seed = 0
    checkpoint_every: Seconds = 60.0
    milestones: Annotated[tuple[Steps, ...], Field(max_length=1000)] = ()
    precision: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"
    resources: Resources
    wandb: Annotated[WandbSpec | None, BeforeValidator(switched)] = None

    @model_validator(mode="after")
    def _check_sections_agree(self) -> "TrainingSpec":
        agent, shard_size = self.algorithm, self.resources.shard_size
        if self.kind == "experts" and len(self.env.levels) > MAX_EXPERT_LEVELS:
            count = "all" if self.env.levels == ALL_LEVELS else f"{len(self.env.levels):,}"
            raise FieldProblem(
                "env.levels",
                f"an experts job takes at most {MAX_EXPERT_LEVELS:,} levels, not {count}; "
                "name them, as in 0-9",
            )
        if self.reuse and self.kind != "experts":
            raise FieldProblem("reuse", "only experts jobs reuse levels; did you mean init_from?")
        if self.resources.learners > 1 and self.kind != "train":
            raise FieldProblem("resources.learners", "each level has one learner; leave it out")
        if isinstance(agent, SearchSpec):
            if self.env.frame_stack > SEARCH_FRAME_STACK:
                most = f"a distilled expert sees at most {SEARCH_FRAME_STACK} frames"
                raise FieldProblem("env.frame_stack", most)
            if self.milestones:
                raise FieldProblem("milestones", "search has no policy until its end; leave it out")
            if self.init_from:
                raise FieldProblem("init_from", "search starts afresh; use ppo, or reuse")
        check_pairings(self)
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
        return self

    @model_validator(mode="after")
    def _check_study(self) -> "TrainingSpec":
        agent = self.algorithm
        of_one_policy = {
            "sampler": self.sampler.name != "uniform",
            "phases": self.phases,
            "evaluation": self.evaluation,
            "algorithm": agent.cloning or agent.pse or agent.diayn or agent.heads.macros,
        }
        for field, is_used in of_one_policy.items():
            if is_used and self.kind == "experts":
                raise FieldProblem(
                    field, "as written, this is for kind: train, and not for experts"
                )
        for env in self.envs:
            if self.sampler.name == "round_robin" and env.levels == ALL_LEVELS:
                raise FieldProblem("sampler", "round_robin needs named levels, and not all")
            if isinstance(self.sampler, LevelReplaySpec) and len(env.levels) > MAX_SCORED_LEVELS:
                raise FieldProblem("sampler", f"plr scores at most {MAX_SCORED_LEVELS:,} levels")
        if agent.pse and agent.pse.random and len(self.env.levels) < 2:
            raise FieldProblem("env.levels", "pse compares two levels, so it needs at least two")
        if self.evaluation and self.steps > MAX_EVALUATIONS * (self.evaluation.every or self.steps):
            raise FieldProblem("evaluation.every", f"gives more than {MAX_EVALUATIONS} evaluations")
        return self

    @property
    def env_id(self) -> str:
        return self.env.id

    @property
    def stages(self) -> tuple[str, ...]:
        own = self.algorithm.stages
        return (*own, "play", "film") if self.kind == "train" else own

    @property
    def envs(self) -> tuple[EnvSpec, ...]:
        """That of each phase, the first included."""
        return (self.env, *(phase.env for phase in self.phases))

    def phase_at(self, steps: int) -> int:
        return bisect_right([phase.at for phase in self.phases], steps)

    @property
    def recipe(self) -> str:
        """Equal for jobs that train in the same way, on whatever game and with whatever seed."""
        fields = self.model_dump(mode="json", include=_RECIPE)
        replace_references(fields, lambda job: [""])
        fields["env"].pop("mode", None)
        if not self.algorithm.overlap:  # stored recipes were made without it
            del fields["algorithm"]["overlap"]
        for env in (fields["env"], *(phase["env"] for phase in fields["phases"])):
            if env.get(option := OFF_UNLESS_STORED.get(self.env.family)) is False:  # likewise
                del env[option]
        text = json.dumps(fields, sort_keys=True).replace(self.env.id, "")
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    @property
    def shards(self) -> int:
        return self.algorithm.envs // self.resources.shard_size

    @property
    def budget(self) -> int:
        """`steps`, rounded up to a whole update where it is all training."""
        if isinstance(self.algorithm, SearchSpec):
            return self.steps
        update = self.algorithm.steps_per_update
        return -(-self.steps // update) * update

    def for_level(self, level: int | None) -> "TrainingSpec":
        """What a level's task needs of the spec, without the list of all the other levels."""
        if level is None:
            return self
        env = self.env.model_copy(update={"levels": LevelSet.parse([level])})
        return self.model_copy(update={"env": env})

    def is_milestone(self, steps: int) -> bool:
        """Whether the update that ends at `steps` passed one."""
        before = steps - self.algorithm.steps_per_update
        return any(before < milestone <= steps for milestone in self.milestones)

    def keeps_policy(self, steps: int) -> bool:
        """At a milestone, and where an evaluation is due."""
        every = self.evaluation.every if self.evaluation else None
        before = max(steps - self.algorithm.steps_per_update, 0)
        return self.is_milestone(steps) or bool(every and before // every < steps // every)

    def warnings(self) -> list[str]:
        found = []
        gathered = self.algorithm.steps_before_learning
        if self.steps < gathered and self.stages[0] == "train":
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
        if self.kind == "experts" and not self.env.has_levels:
            found.append(
                f"env.id: {self.env.id} may never report a level as completed; such a level "
                "trains for its whole budget and counts as unsolved"
            )
        if isinstance(self.env, GymSpec) and (unseen := self.env.unseen_fields):
            found.append(f"env.id: the policy does not see {unseen}, which has no fixed size")
        if self.phases and self.phases[-1].at >= self.budget:
            found.append(f"phases: the last begins at {self.phases[-1].at:,}, after the job ends")
        if self.evaluation:
            tested = {_game(suite.env) for suite in self.evaluation.suites.values()}
            found += [
                f"evaluation.suites: none plays {_game(env)}, which a phase trains on; a suite "
                "changes the job's first env, so give it that id and mode"
                for env in self.envs[1:]
                if _game(env) not in tested
            ]
        return found + (self.evaluation.warnings() if self.evaluation else [])

    @property
    def fixed_fields(self) -> tuple[str, ...]:
        # Scores of robustness hold for one level of noise.
        fields = (*_FIXED_FIELDS, "algorithm.noise") if self.algorithm.practice else _FIXED_FIELDS
        return (*fields, "evaluation.suites") if self.evaluation else fields


def _game(env: EnvSpec) -> str:
    return f"{env.id} in {env.mode} mode" if isinstance(env, ProcgenSpec) else env.id
