"""What actors, learners and the scheduler need to know of any job that trains."""

import hashlib
import json
from bisect import bisect_right
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field, SerializeAsAny

from levelfleet.core.errors import BadInput
from levelfleet.core.levels import NO_LEVELS, LevelSet
from levelfleet.core.records import Ending
from levelfleet.spec.agents import BaseAgentSpec
from levelfleet.spec.base import JobSpec, Label, Seed, SpecOf
from levelfleet.spec.code import unless_empty, without_probes
from levelfleet.spec.curriculum import CurriculumPhase, SamplerSpec
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.networks import NetworkSpec
from levelfleet.spec.playing import EvaluationSpec
from levelfleet.spec.references import JobId, Reference, TrainedPolicy, replace_references
from levelfleet.spec.stages import Stage
from levelfleet.spec.values import (
    Levels,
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

MULTI_GAME = "multi-game"
VALIDATION_SUITE = "validation"
"""The only one of a tune job's trial."""

_RECIPE = {"env", "algorithm", "network", "steps", "sampler", "phases", "init_from"}


class Resources(Section):
    """Where a job runs, and how its work is cut up."""

    actors: CountOrAuto = None
    """How many processes play, at most one for each shard. `auto` is one on a host with a GPU or
    for each expert, and else one for each shard. It never changes a synchronous job's result."""
    device: Annotated[str, one_of("auto", "cpu", "cuda")] = "auto"
    """Where the learner runs. `auto` takes a GPU if a learner's node has one."""
    actor_device: Annotated[str, one_of("auto", "cpu", "cuda")] = "auto"
    """Where actors choose actions. `auto` uses their host's GPU if the job trains on a GPU."""
    inference: Annotated[str, one_of("auto", "actor", "learner")] = "auto"
    """Who chooses the actions of an actor without a GPU. `auto` takes the quicker of the two."""
    learners: Annotated[Whole, Field(ge=1, le=256)] = 1
    """How many learners share each update, each with a GPU or a core. `--serial` uses one."""
    threads: CountOrAuto = None
    """The learner's threads; `auto` is its share of its node's cores. They change no result."""
    shard_size: Count
    """How many envs are stepped together: by default up to 16, or 32 for experts. It must divide
    each game's share of `algorithm.envs`, and it changes the result."""
    micro_batch: Count
    """Observations in one pass of a thread: 256 for `nature`, 64 for `impala` and for your own
    network on images, else 128. A GPU starts from at least 4096. It is halved when memory runs
    out."""


class WandbSpec(Section):
    """Copies the job's metrics to Weights & Biases."""

    project: Label = "levelfleet"
    """The project that the run goes to."""
    entity: Label | None = None
    """The user or team that owns the project. By default, that of your login."""
    mode: Annotated[str, one_of("online", "offline")] | None = None
    """Whether the run is sent or only stored. By default, as $WANDB_MODE says."""


class TunedLevels(Section):
    """Levels on which a job's settings were chosen."""

    game: str
    """The env's id."""
    levels: Levels
    """Its validation levels."""


class TrainingSpec(JobSpec):
    """The fields of any job that trains."""

    is_per_level: ClassVar[bool] = False
    """Whether each level gets a task and a policy of its own."""

    method: Label
    """What a comparison groups it under. By default, its agent, parts and sampler, and
    `multi-game` if it has several."""
    env: SerializeAsAny[EnvSpec]
    """What is played: an id such as `procgen/maze`, or a mapping with `id` and options."""
    algorithm: SerializeAsAny[BaseAgentSpec]
    """The agent: its name, or a mapping with `name`, options and parts. By default `ppo`, and
    `search` for Procgen experts."""
    network: SerializeAsAny[NetworkSpec]
    """A name, or a mapping with `name` and options. By default `impala` for Procgen, `nature` for
    other images and for experts, `grid` for small grids, and `mlp` for vectors and for `search`.
    Your own is named as `module:name`."""
    steps: Steps
    """How many agent steps it trains on, rounded up to an update; for experts, on each level. By
    default 25M on easy Procgen, 200M on hard, 10M on Atari, and 500k elsewhere and for experts;
    100M for `search`, and 1M for `bc`."""
    time_limit: Seconds | None = None
    """A cap in CPU seconds, or a time such as `5m`; for experts, per level. `search` has 120."""
    stop_at: Steps | None = unless_empty(None)
    """Ends a train job at this step, while its schedules still span `steps`. To go on, resume it
    with a higher one, or with `null`."""
    stop_when_solved: bool = True
    """Whether an expert that is trained by RL stops once it solves its level."""
    reuse: JobId | None = None
    """The id of an experts job whose levels this one takes over."""
    init_from: TrainedPolicy | None = None
    """The policy that training starts from: a job's id or, for a train job, also `ID@STEPS` or the
    path of a `.safetensors` file. The network, the frame stack and the actions must be the same,
    and for experts the game."""
    tuned_by: JobId | None = unless_empty(None)
    """The id of a tune job, whose best values replace this train job's own when it starts."""
    tuned_on: Annotated[tuple[TunedLevels, ...], Field(max_length=1000)] = unless_empty(())
    """A list of `{game, levels}` on which its settings were chosen, and which are therefore never
    held out. A search fills it in."""
    written: str = unless_empty("")
    """Filled in where a search will change the spec: its fields without their defaults, as JSON."""
    swept: tuple[str, ...] = unless_empty(())
    """Filled in with `written`: the fields that its matrix sets, which a search may not change."""
    sampler: SerializeAsAny[SamplerSpec]
    """How each episode's level is chosen: `uniform` (the default), `round_robin` or `plr`."""
    phases: tuple[CurriculumPhase, ...] = ()
    """A curriculum: changes to the env, each from a given step on."""
    evaluation: EvaluationSpec | None = None
    """Levels to evaluate the policy on while it trains."""
    seed: Seed = 0
    """Decides all of the job's chance."""
    checkpoint_every: Seconds = 60.0
    """Seconds between checkpoints. The newest two are kept."""
    milestones: Annotated[tuple[Steps, ...], Field(max_length=1000)] = ()
    """Steps, such as `[1M, 5M]`, at which a checkpoint and a policy are kept for good."""
    precision: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"
    """That of the encoder; weights and heads stay float32. `auto` is bfloat16 where the hardware
    has it. The default is float32 for `mlp`, `grid`, `trpo` and `search`."""
    resources: Resources
    """Where the job runs, and how its work is cut up."""
    wandb: Annotated[WandbSpec | None, BeforeValidator(switched)] = None
    """Copies the metrics to Weights & Biases: `true`, or a mapping of options."""

    @property
    def env_id(self) -> str:
        return self.env.label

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
        fields = without_probes(self.model_dump(mode="json", include=_RECIPE))
        fields |= {"code": self.code.hash} if self.code else {}
        replace_references(fields, self.sources, lambda job: [""])
        fields["env"].pop("mode", None)
        if not self.algorithm.overlap:  # stored recipes were made without it
            del fields["algorithm"]["overlap"]
        for env in (fields["env"], *(phase["env"] for phase in fields["phases"])):
            for option in self.env.off_unless_stored:
                if env[option] is False:  # likewise
                    del env[option]
        text = json.dumps(fields, sort_keys=True)
        if not self.env.has_several_games:  # which games share a policy is a part of the method
            text = text.replace(self.env.id, "")
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    @property
    def shards(self) -> int:
        return self.algorithm.envs // self.resources.shard_size

    def game_of(self, shard: int) -> int:
        """Its place in `env.ids`. Any run of shards, as an asynchronous batch is, mixes games."""
        return shard % len(self.env.ids)

    @property
    def games_of_envs(self) -> list[int]:
        return [self.game_of(e // self.resources.shard_size) for e in range(self.algorithm.envs)]

    @property
    def budget(self) -> int:
        return self.algorithm.budget(self.steps)

    @property
    def caps(self) -> str:
        stop = f"stop_at ({self.stop_at:,}), " if self.stop_at else ""
        return f"{stop}steps ({self.budget:,}) or time_limit ({self.time_limit or 'none'})"

    @property
    def is_settled(self) -> bool:
        """Whether it trains as it stands, and waits for no search's values."""
        return not self.written

    @property
    def last_step(self) -> int:
        return self.algorithm.budget(min(self.steps, self.stop_at or self.steps))

    def ending_at_last_step(self) -> Ending:
        if self.last_step < self.budget:
            return Ending.at_cap("stop_at", f"{self.last_step:,} of {self.budget:,} are spent")
        return Ending.at_cap("steps", f"all {self.budget:,} are spent")

    def learnt_levels(self, spec_of: SpecOf) -> dict[str, LevelSet]:
        """Its `trained_levels`, less those that only chose settings."""

        def untuned(spec: JobSpec) -> JobSpec:
            return spec.model_copy(update={"tuned_on": (), "tuned_by": None})

        return untuned(self).trained_levels(lambda job: untuned(spec_of(job)))

    def trained_levels(self, spec_of: SpecOf) -> dict[str, LevelSet]:
        """In any phase, in replays, before `init_from`, or in the search for its settings."""
        played = self.envs if self.algorithm.learns_from_its_envs else ()
        parts = [(game, env.levels) for env in played for game in env.ids]
        tuned_on = self.tuned_on
        for reference in self.references():
            source = spec_of(reference.job)
            if reference.field == "tuned_by" and isinstance(source, TrainingSpec):
                tuned_on += source.tuned_on
            else:
                parts += source.trained_levels(spec_of).items()
        parts += [(each.game, each.levels) for each in tuned_on]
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

    def check_will_keep(self, reference: Reference) -> None:
        """For another job of its pipeline, which can be refused before this one has trained."""
        if reference.steps and reference.job.startswith("$"):
            steps = self.algorithm.budget(reference.steps)
            if steps > self.budget or not (steps == self.budget or self.keeps_policy(steps)):
                raise BadInput(
                    f"{reference} keeps no policy of step {reference.steps:,}; see its milestones"
                )

    def keeps_policy(self, steps: int) -> bool:
        """At a milestone, and where an evaluation is due."""
        every = self.evaluation.every if self.evaluation else None
        before = max(steps - self.algorithm.steps_per_update, 0)
        return self.is_milestone(steps) or bool(every and before // every < steps // every)
