"""Jobs and sections that play a fixed policy: evaluations, replays, and comparisons of results."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from levelfleet.errors import SpecError
from levelfleet.levels.sets import ALL_LEVELS
from levelfleet.spec.base import JobSpec, Seed
from levelfleet.spec.envs import AtariSpec, EnvSpec, ProcgenSpec, resolve_env, vary_env
from levelfleet.spec.references import RANDOM, JobId, PolicySource
from levelfleet.spec.values import (
    FieldProblem,
    Fraction,
    Section,
    Steps,
    Whole,
    as_list,
    check,
    one_of,
)

MAX_EPISODES = 200_000
MAX_SUITES = 20
TRAINING_LEVELS = "train"
MAIN_SUITE = "main"
"""An evaluate job's only one."""

EpisodeCount = Annotated[Whole, Field(ge=1, le=MAX_EPISODES)]


class PlayOptions(Section):
    episodes: EpisodeCount
    """Of each level."""
    sample: EpisodeCount = 200
    """How many levels stand for `all`, or for a larger training set."""
    greedy: bool | None = None
    """By default, only experts are."""
    epsilon: Fraction | None = None
    """By default 0, but 0.01 for a Q-policy that is not told to be greedy."""
    gamma: Fraction


class Suite(Section):
    env: SerializeAsAny[EnvSpec]
    on_training_levels: bool
    held_out: bool


class EvaluationSpec(PlayOptions):
    """A train job's `evaluation` section."""

    every: Steps | None = None
    video: bool = False
    """Films the first level of each suite."""
    suites: dict[str, Suite]

    def warnings(self) -> list[str]:
        found = (protocol_warning(suite.env) for suite in self.suites.values())
        return list(dict.fromkeys(filter(None, found)))

    @model_validator(mode="after")
    def _check_size(self) -> "EvaluationSpec":
        for suite in self.suites.values():
            _check_episode_count(suite.env, self, is_sampled=suite.on_training_levels)
        return self


class PlaySpec(PlayOptions, JobSpec):
    env: SerializeAsAny[EnvSpec]
    policy: PolicySource
    seed: Seed = 0

    @property
    def env_id(self) -> str:
        return self.env.id

    @property
    def stages(self) -> tuple[str, ...]:
        return ("play",)

    @model_validator(mode="after")
    def _check_size(self) -> "PlaySpec":
        _check_episode_count(self.env, self)
        return self


class EvaluateSpec(PlaySpec):
    held_out: bool = False
    """Refuses levels that the policy was trained on."""
    cross: bool = False
    """Every expert plays every level."""
    adapt: Annotated[Whole, Field(ge=0, le=1000)] = 0
    """PPO updates that a copy of the policy makes on each level, before it is scored there."""

    @model_validator(mode="after")
    def _check_adaptation(self) -> "EvaluateSpec":
        if self.adapt and self.policy == RANDOM:
            raise FieldProblem("adapt", "random actions have no weights to adapt")
        return self

    def warnings(self) -> list[str]:
        return list(filter(None, [protocol_warning(self.env)]))


class ReplaysSpec(PlaySpec):
    @model_validator(mode="after")
    def _check_levels(self) -> "ReplaysSpec":
        if self.env.has_levels and self.env.levels == ALL_LEVELS:
            raise FieldProblem("env.levels", "name the levels to record, as in 0-199")
        return self


class CompareSpec(JobSpec):
    evaluations: Annotated[
        tuple[JobId, ...], BeforeValidator(as_list), Field(min_length=1, max_length=5000)
    ]
    suite: str | None = None
    interval: Annotated[str, one_of("calibrated", "rliable")] = "calibrated"

    @property
    def stages(self) -> tuple[str, ...]:
        return ("compare",)


def resolve_play(written: dict[str, Any], kind: str) -> PlaySpec:
    section = EvaluateSpec if kind == "evaluate" else ReplaysSpec
    env = resolve_env(written.get("env"))
    preset = _preset(env) | {"name": f"{env.game}-{kind}"}
    return check(section, preset | written | {"env": env, "kind": kind})


def resolve_evaluation(written: Any, env: EnvSpec, gamma: float) -> EvaluationSpec:
    if not isinstance(written, dict):
        raise SpecError(
            "evaluation: must be a mapping, such as {every: 1M}; {} is once, at the end"
        )
    default = {"train": None, "test": {"levels": "all"}}
    if not env.has_levels or getattr(env, "mode", None) == "exploration":
        del default["test"]
    suites = written.get("suites", default)
    if not isinstance(suites, dict) or not 0 < len(suites) <= MAX_SUITES:
        raise SpecError(
            f"evaluation.suites: must name 1 to {MAX_SUITES}, as in {{test: {{levels: all}}}}"
        )
    suites = {name: _resolve_suite(name, suite, env) for name, suite in suites.items()}
    preset = _preset(env) | {"gamma": gamma}
    return check(EvaluationSpec, preset | written | {"suites": suites}, "evaluation")


def _resolve_suite(name: str, written: Any, env: EnvSpec) -> Suite:
    """A suite is written as its changes to the training env."""
    path = f"evaluation.suites.{name[:60]}"
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        raise SpecError(f"{path}: a suite's name is up to 40 letters, digits, _ and -")
    if not isinstance(changes := written or {}, dict):
        raise SpecError(f"{path}: must be a mapping of env fields, such as {{levels: all}}")
    flags = {key: changes[key] for key in ("held_out", "on_training_levels") if key in changes}
    changes = {key: value for key, value in changes.items() if key not in flags}
    if isinstance(changes.get("env"), dict):
        changes = changes.pop("env") | changes
    if str(changes.get("levels")).strip().lower() == TRAINING_LEVELS:
        del changes["levels"]
    varied = vary_env(env, changes, path)
    on_training = "levels" not in changes and varied.levels == env.levels
    defaults = {"on_training_levels": on_training, "held_out": "levels" in changes}
    return check(Suite, defaults | flags | {"env": varied}, path)


def _preset(env: EnvSpec) -> dict[str, Any]:
    gamma = 0.999 if isinstance(env, ProcgenSpec) else 0.99
    return {"episodes": 1 if env.has_levels else 10, "gamma": gamma}


def _check_episode_count(env: EnvSpec, options: PlayOptions, is_sampled: bool = False) -> None:
    levels = len(env.levels)
    if env.levels == ALL_LEVELS or is_sampled:
        levels = min(levels, options.sample) if env.has_levels or is_sampled else 1
    if levels * options.episodes > MAX_EPISODES:
        raise FieldProblem(
            "episodes",
            f"{levels:,} levels with {options.episodes:,} each is more than the limit of "
            f"{MAX_EPISODES:,} episodes",
        )


def protocol_warning(env: EnvSpec) -> str | None:
    if not isinstance(env, AtariSpec):
        return None
    baselines = {"sticky_actions": 0, "noop_max": 30, "frame_skip": 4, "max_episode_steps": None}
    if changed := [name for name, value in baselines.items() if getattr(env, name) != value] or (
        ["mode or difficulty"] if env.is_variant else []
    ):
        return (
            f"{', '.join(changed)}: the human and random scores were measured under the noop30 "
            "protocol, so normalised scores here are not comparable with published ones"
        )
    return None
