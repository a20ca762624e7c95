"""How a fixed policy is played, and a train job's `evaluation` section."""

import re
from typing import Annotated, Any

from pydantic import Field, SerializeAsAny, model_validator

from levelfleet.core.errors import SpecError
from levelfleet.core.levels import ALL_LEVELS
from levelfleet.spec.envs import EnvSpec, vary_env
from levelfleet.spec.values import FieldProblem, Fraction, Section, Steps, Whole, check

MAX_EPISODES = 200_000
MAX_SUITES = 20
TRAINING_LEVELS = "train"
MAIN_SUITE = "main"
"""An evaluate job's only one."""

EpisodeCount = Annotated[Whole, Field(ge=1, le=MAX_EPISODES)]


class PlayOptions(Section):
    episodes: EpisodeCount
    """How many are played on each level: 1 where the env has levels, and otherwise 10."""
    sample: EpisodeCount = 200
    """How many levels are drawn to stand for `all`, or for a larger training set."""
    greedy: bool | None = None
    """Plays the likeliest action, and does not sample one. By default, only experts do."""
    epsilon: Fraction | None = None
    """The chance of a random action: by default 0, or 0.01 for a Q-policy that is not greedy."""
    gamma: Fraction
    """For the discounted return. It is the agent's, or else 0.999 on Procgen and 0.99 elsewhere."""


class Suite(Section):
    """One test of an `evaluation`."""

    env: SerializeAsAny[EnvSpec]
    """The training env with the suite's changes, which can also be written without this key."""
    on_training_levels: bool
    """Plays the levels that are being trained on. It is true unless the suite names `levels`."""
    held_out: bool
    """Refuses levels that are trained on. It is true if the suite names `levels`."""


class EvaluationSpec(PlayOptions):
    """Scores a train job's policy as it goes, on suites of levels."""

    every: Steps | None = None
    """Steps between evaluations. Without it, there is one at the end."""
    video: bool = False
    """Films the first level of each suite."""
    suites: dict[str, Suite]
    """Changes to the env, by name. By default: `train`, and `test` on levels held out."""

    def warnings(self) -> list[str]:
        found = (suite.env.score_warning() for suite in self.suites.values())
        return list(dict.fromkeys(filter(None, found)))

    @model_validator(mode="after")
    def _check_size(self) -> "EvaluationSpec":
        for suite in self.suites.values():
            check_episode_count(suite.env, self, is_sampled=suite.on_training_levels)
        return self


def resolve_evaluation(written: Any, env: EnvSpec, gamma: float) -> EvaluationSpec:
    if not isinstance(written, dict):
        raise SpecError(
            "evaluation: must be a mapping, such as {every: 1M}; {} is once, at the end"
        )
    default = {"train": None, "test": {"levels": "all"}}
    if not env.has_levels or env.has_fixed_level:
        del default["test"]
    suites = written.get("suites", default)
    if not isinstance(suites, dict) or not 0 < len(suites) <= MAX_SUITES:
        raise SpecError(
            f"evaluation.suites: must name 1 to {MAX_SUITES}, as in {{test: {{levels: all}}}}"
        )
    suites = {name: _resolve_suite(name, suite, env) for name, suite in suites.items()}
    preset = play_defaults(env) | {"gamma": gamma}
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


def play_defaults(env: EnvSpec) -> dict[str, Any]:
    return {"episodes": 1 if env.has_levels else 10, "gamma": env.default_gamma}


def check_episode_count(env: EnvSpec, options: PlayOptions, is_sampled: bool = False) -> None:
    levels = len(env.levels)
    if env.levels == ALL_LEVELS or is_sampled:
        levels = min(levels, options.sample) if env.has_levels or is_sampled else 1
    levels *= len(env.ids)
    if levels * options.episodes > MAX_EPISODES:
        raise FieldProblem(
            "episodes",
            f"{levels:,} levels with {options.episodes:,} each is more than the limit of "
            f"{MAX_EPISODES:,} episodes",
        )
