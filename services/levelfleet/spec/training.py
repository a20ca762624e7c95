"""What actors, learners and the scheduler need to know of any job that trains."""

import hashlib
import json
from bisect import bisect_right
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field, SerializeAsAny

from levelfleet.core.levels import NO_LEVELS, LevelSet
from levelfleet.spec.agents import AgentSpec
from levelfleet.spec.base import JobSpec, Label, Seed, SpecOf
from levelfleet.spec.curriculum import CurriculumPhase, SamplerSpec
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.networks import NetworkSpec
from levelfleet.spec.playing import EvaluationSpec
from levelfleet.spec.references import JobId, replace_references
from levelfleet.spec.stages import Stage
from levelfleet.spec.values import (
    Seconds,
    Section,
    Steps,
    Whole,
    one_of,
    or_auto,
    switched,
    whole_number,
)

Count = Annotated[Whole, Field(ge=1, le=65_536)]
CountOrAuto = Annotated[Count | None, or_auto(whole_number)]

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
    is_per_level: ClassVar[bool] = False
    """Whether each level gets a task and a policy of its own."""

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
    phases: tuple[CurriculumPhase, ...] = ()
    evaluation: EvaluationSpec | None = None
    seed: Seed = 0
    checkpoint_every: Seconds = 60.0
    milestones: Annotated[tuple[Steps, ...], Field(max_length=1000)] = ()
    precision: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"
    resources: Resources
    wandb: Annotated[WandbSpec | None, BeforeValidator(switched)] = None

    @property
    def env_id(self) -> str:
        return self.env.id

    @property
    def stages(self) -> dict[str, Stage]:
        return self.algorithm.stages

    @property
    def first_stage(self) -> str:
        return next(iter(self.stages))

    @property
    def has_scores(self) -> bool:
        return self.evaluation is not None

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
        replace_references(fields, self.sources, lambda job: [""])
        fields["env"].pop("mode", None)
        if not self.algorithm.overlap:  # stored recipes were made without it
            del fields["algorithm"]["overlap"]
        for env in (fields["env"], *(phase["env"] for phase in fields["phases"])):
            for option in self.env.off_unless_stored:
                if env[option] is False:  # likewise
                    del env[option]
        text = json.dumps(fields, sort_keys=True).replace(self.env.id, "")
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    @property
    def shards(self) -> int:
        return self.algorithm.envs // self.resources.shard_size

    @property
    def budget(self) -> int:
        return self.algorithm.budget(self.steps)

    def trained_levels(self, spec_of: SpecOf) -> dict[str, LevelSet]:
        """In any phase, in replays, or before `init_from`."""
        played = self.envs if self.algorithm.learns_from_its_envs else ()
        parts = [(env.id, env.levels) for env in played]
        for reference in self.references():
            parts += spec_of(reference.job).trained_levels(spec_of).items()
        found: dict[str, LevelSet] = {}
        for game, levels in parts:
            found[game] = found.get(game, NO_LEVELS) | levels
        return found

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
