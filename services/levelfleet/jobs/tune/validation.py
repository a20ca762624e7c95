"""The `validation` section: the levels on which trials are scored."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from levelfleet.core.errors import SpecError
from levelfleet.core.levels import ALL_LEVELS, LevelSet
from levelfleet.spec.code import Options, unless_empty
from levelfleet.spec.envs import EnvSpec, vary_env
from levelfleet.spec.playing import MAX_EPISODES, EpisodeCount
from levelfleet.spec.training import VALIDATION_SUITE, TrainingSpec
from levelfleet.spec.values import Levels, Section, check

_LEVELS, _SEEDS = 200, 20


class Validation(Section):
    """How a tune job scores its trials."""

    levels: Levels | None = None
    """Seeds that neither training nor a test names. By default, the `sample` highest of those."""
    sample: EpisodeCount | None = unless_empty(None)
    """How many levels the default takes: 200 where the env has levels, and otherwise 20."""
    episodes: EpisodeCount = 1
    """How many are played on each level. It is 20 if the env has one fixed level."""
    greedy: bool = False
    """Plays the likeliest action, and does not sample one."""
    env: Options = unless_empty({})
    """Changes to the env that it plays, such as `{mode: hard}`."""

    def played_env(self, trained_in: EnvSpec) -> EnvSpec:
        levels = {"levels": str(self.levels)} if self.levels else {}
        return vary_env(trained_in, self.env | levels, "validation.env")

    def evaluation(self, trained_in: EnvSpec) -> dict[str, Any]:
        """A trial's section. Whatever it changes of its own env, it takes the same test."""
        env = self.played_env(trained_in)
        of_the_method = {"frame_stack", *env.unscored_fields} - self.env.keys()
        suite = env.model_dump(mode="json", exclude=of_the_method)
        suites = {VALIDATION_SUITE: suite | {"held_out": False}}
        return {"episodes": self.episodes, "greedy": self.greedy, "suites": suites}


def resolve_validation(written: Any, job: TrainingSpec) -> Validation:
    found = check(Validation, written, "validation")
    if "levels" in found.env:
        raise SpecError("validation.env.levels: write it as validation.levels")
    if found.levels and found.sample:
        raise SpecError("validation.sample: the levels are named, so leave it out")
    if (env := found.played_env(job.env)).has_fixed_level:
        return check(Validation, {"episodes": _SEEDS} | written | {"sample": None}, "validation")
    tests = job.evaluation.suites.values() if job.evaluation else ()
    count = found.sample or (_LEVELS if env.has_levels else _SEEDS)
    levels = found.levels or _highest_free(count, [*job.envs, *(suite.env for suite in tests)])
    if len(levels) * len(env.ids) * found.episodes > MAX_EPISODES:
        raise SpecError(f"validation.levels: name levels for at most {MAX_EPISODES:,} episodes")
    return found.model_copy(update={"levels": levels, "sample": None})


def _highest_free(count: int, envs: Iterable[EnvSpec]) -> LevelSet:
    """Leaving these out of `all` keeps the place of every lower level, and so a test's sample."""
    free = ALL_LEVELS
    for env in (env for env in envs if env.levels != ALL_LEVELS):
        free -= env.levels
    if len(free) < count:
        raise SpecError("validation.levels: training and tests leave too few levels free")
    return LevelSet.parse(islice(chain.from_iterable(map(reversed, free.ranges[::-1])), count))
