"""The spec of a job that plays a fixed policy."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, SerializeAsAny, model_validator

from levelfleet.core.errors import BadInput
from levelfleet.core.levels import LevelSet
from levelfleet.spec.agents import acting_with
from levelfleet.spec.base import JobSpec, Seed, SpecOf
from levelfleet.spec.code import Options, unless_empty
from levelfleet.spec.envs import EnvSpec, resolve_env, unlike_spaces
from levelfleet.spec.held_out import check_held_out
from levelfleet.spec.networks import Heads
from levelfleet.spec.playing import PlayOptions, check_episode_count, play_defaults
from levelfleet.spec.references import RANDOM, PolicySource, Reference
from levelfleet.spec.stages import Stage
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import FieldProblem, Whole, check

PLAY_STAGE = {"play": Stage("levelfleet.jobs.evaluate.work:play_episodes")}
FREE_FOR_EXPERTS = ("env.levels", "env.frame_stack", "env.max_episode_steps", "env.fit_spaces")
"""An expert knows one level, as that level looks in its own env. Only these fields may differ."""


def require_same_spaces(source: Reference | str, theirs: EnvSpec, ours: EnvSpec) -> None:
    """What was made without action masks fits an env whose masks can be switched off here."""
    game = ours.per_game[0]
    if game.spaces.mask and not (theirs.spaces.mask or game.probed):
        game = game.without_masks()
    if reason := unlike_spaces(theirs, game):
        raise BadInput(f"{source} is for {theirs.label}, which does not fit {ours.label}: {reason}")


class PlaySpec(PlayOptions, JobSpec):
    sources: ClassVar[dict[str, tuple[str, ...]]] = {"policy": ("train", "experts")}

    env: SerializeAsAny[EnvSpec]
    """The env and the levels to play. The frame stack is the policy's own."""
    policy: PolicySource
    """A job's id, `ID@STEPS`, the path of a `.safetensors` file, or `random`."""
    acting_options: Options = unless_empty({})
    """Changes to how the policy plays, where its agent allows them, such as `{subgoals: 0}`."""
    seed: Seed = 0
    """Fixes the sample of levels and the actions that are drawn."""
    trust_code: bool = unless_empty(False)
    """Runs the code of a policy file or a remote job. A job of this home needs no such word,
    unless it was imported and is not trusted yet."""

    @classmethod
    def resolve(cls, written: dict[str, Any]) -> JobSpec:
        env = resolve_env(written.get("env"))
        defaults = play_defaults(env) | {"name": f"{env.short_name}-{written['kind']}"}
        return check(cls, defaults | written | {"env": env})

    @property
    def env_id(self) -> str:
        return self.env.label

    @property
    def stages(self) -> dict[str, Stage]:
        return PLAY_STAGE

    @property
    def crosses(self) -> bool:
        """Whether every expert plays every level."""
        return getattr(self, "cross", False)

    def needs_trust_in(self, reference: Reference) -> bool:
        return not self.trust_code

    def trained_levels(self, spec_of: SpecOf) -> dict[str, LevelSet]:
        return dict.fromkeys(self.env.ids, self.env.levels)

    def warnings(self) -> list[str]:
        names = ", ".join(self.code.passed_over[:9] if self.code else ())
        text = f"code: it runs {names} as when the policy was trained; put new code in a new file"
        return [text] * bool(names)

    def check_source(self, reference: Reference, source: TrainingSpec) -> None:
        require_same_spaces(reference, source.env, self.env)
        if self.acting_options:
            if source.is_per_level:
                raise BadInput("acting_options are for the policy of a train job")
            acting_with(source.algorithm.model_dump(mode="json"), self.acting_options)
        if source.is_per_level:
            if self.env.has_several_games:
                raise BadInput(f"the experts of {reference} play one game, and env.id has several")
            if reference.steps is not None:
                raise BadInput("only a train job has policies by step")
            if not self.crosses:
                self._check_experts(reference, source)
        elif self.crosses:
            raise BadInput(f"cross is for an experts job, and {reference} has one policy")
        else:
            source.check_will_keep(reference)

    def _check_experts(self, reference: Reference, source: TrainingSpec) -> None:
        self.require_equal(reference, source, ["env"], "env.action_masks", *FREE_FOR_EXPERTS)
        if missing := self.env.levels - source.env.levels:
            raise BadInput(
                f"{reference} has no expert for levels {str(missing)[:60]}; it has "
                f"{str(source.env.levels)[:60]}. With cross: true, every expert plays every level"
            )

    @model_validator(mode="after")
    def _check_size(self) -> "PlaySpec":
        check_episode_count(self.env, self)
        if self.acting_options and self.policy == RANDOM:
            raise FieldProblem("acting_options", "random actions have none")
        return self


class EvaluateSpec(PlaySpec):
    """Plays a policy, or each level's expert, and scores it."""

    implementation: ClassVar[str] = "levelfleet.jobs.evaluate.kind:Evaluate"
    status_keys: ClassVar[tuple[str, ...]] = ("results", "scores")

    held_out: bool = False
    """Refuses levels that the policy was trained on."""
    cross: bool = False
    """For the policies of an experts job: every expert plays every level, and not only its own."""
    adapt: Annotated[Whole, Field(ge=0, le=1000)] = 0
    """PPO updates that a copy of the policy makes on each level, before it is scored there."""

    @model_validator(mode="after")
    def _check_adaptation(self) -> "EvaluateSpec":
        if self.adapt and self.policy == RANDOM:
            raise FieldProblem("adapt", "random actions have no weights to adapt")
        return self

    @property
    def has_scores(self) -> bool:
        return True

    def check_source(self, reference: Reference, source: TrainingSpec) -> None:
        agent = source.algorithm
        is_plain = agent.has_network and not agent.is_more_than_a_network
        if self.adapt and not (is_plain and agent.heads == Heads()):
            raise BadInput(f"adapt trains with PPO, which cannot go on from {agent.name}")
        super().check_source(reference, source)

    def check_sources(self, spec_of: SpecOf) -> list[str]:
        warnings = super().check_sources(spec_of)
        for reference in self.references() if self.held_out else ():
            if isinstance(source := spec_of(reference.job), TrainingSpec):
                check_held_out("held_out", self.env, source.trained_levels(spec_of), source.envs)
        return warnings

    def warnings(self) -> list[str]:
        return super().warnings() + list(filter(None, [self.env.score_warning()]))
