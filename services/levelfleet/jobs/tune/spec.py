"""The spec of a tune job: that of a train job, and what to search."""

import json
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import Field

from levelfleet.core.errors import BadInput, SpecError
from levelfleet.core.levels import ALL_LEVELS, NO_LEVELS
from levelfleet.jobs.train.spec import TrainSpec
from levelfleet.jobs.train.tuned import as_written, resolve_with
from levelfleet.jobs.tune.space import (
    Range,
    first_accepted,
    first_searched,
    read_space,
    refused_parts,
    with_types_of,
)
from levelfleet.jobs.tune.validation import Validation, resolve_validation
from levelfleet.spec.base import JobSpec, Seed, SpecOf, flat_fields
from levelfleet.spec.code import UNTRIED, unless_empty
from levelfleet.spec.held_out import LevelsByGame
from levelfleet.spec.references import Reference
from levelfleet.spec.stages import Stage
from levelfleet.spec.training import TrainingSpec, TunedLevels
from levelfleet.spec.values import Section, Whole, blame, check, our_name_for, unknown_key

MAX_TRIALS = 500
STEER = "steer"
_SEED = 1000

_SEARCHED = (
    "algorithm", "network", "env", "sampler", "phases", "steps", "time_limit", "precision",
    "resources",
)  # fmt: skip
_FREE = ("name", "tags", "priority", "trials", "parallel", "checkpoint_every", "resources", "wandb")


class TuneSpec(TrainSpec):
    """Searches for the values with which a train job does best on validation levels."""

    implementation: ClassVar[str] = "levelfleet.jobs.tune.kind:Tune"
    sections: ClassVar[dict[str, type[Section]]] = {"range": Range, "validation": Validation}
    progress_unit: ClassVar[str] = "trials"
    status_keys: ClassVar[tuple[str, ...]] = ("trials", "best_spec", "jobs")

    search: dict[str, Range | list[Any]]
    """By dotted field, a list of choices, or a range as in `{low: 1e-5, high: 0.1, log: true}`."""
    trials: Annotated[Whole, Field(ge=1, le=MAX_TRIALS)] = 20
    """How many sets of values are trained. Those that are refused do not count."""
    parallel: Annotated[Whole, Field(ge=1, le=MAX_TRIALS)] = 4
    """The most trials that train at once. With 1, a search repeats exactly on a cluster too."""
    checks: Annotated[Whole, Field(ge=1, le=10)] = 4
    """How often a trial is scored: at its end, at half of its steps, at a quarter, and so on. The
    worse half stops at each. With 1, none stops early."""
    validation: Validation = Validation()
    """The levels on which trials are scored."""
    seed: Seed = _SEED
    """That of every trial. The best one may have been lucky, so it is none that studies use."""
    probed: str = unless_empty("")
    """What trying the search's values has shown."""

    @classmethod
    def resolve(cls, written: dict[str, Any]) -> JobSpec:
        with blame("kind"):
            cls.refuse_unknown_keys(written)
        own = {name: v for name, v in written.items() if name not in TrainSpec.model_fields}
        job = TrainSpec.resolve(cls.keeping({n: v for n, v in written.items() if n not in own}))
        assert isinstance(job, TrainSpec)
        for field in filter(written.get, ("tuned_by", "stop_at")):
            raise SpecError(f"{field}: this is for kind: train, and not for tune")
        space, guessed = read_space(own.get("search"))
        for field in space:
            _check_searchable(field, job)
        if swept := first_searched(space, job.swept):
            raise SpecError(f"search: the matrix sets {swept} too; leave it to one of them")
        validation = resolve_validation(own.get("validation", {}), job)
        env = validation.played_env(job.env)
        ours = (TunedLevels(game=game, levels=env.levels) for game in env.ids)
        tuned_on = dict.fromkeys((*job.tuned_on, *ours))
        own |= {"search": space, "validation": validation, "tuned_on": tuple(tuned_on)}
        own |= {"name": written.get("name", f"{job.name}-tune")}
        own |= {"seed": written.get("seed", _SEED)}
        spec = check(cls, dict(job) | own)
        return spec if spec.probed else spec._tried(guessed)

    def _tried(self, guessed: set[str]) -> "TuneSpec":
        resolve = partial(resolve_with, self.trial_fields(as_written(self)))
        values, example = first_accepted(self.search, resolve)
        space = with_types_of(example, self.search, guessed)
        probed = json.dumps(list(refused_parts(space, values, resolve)))
        return self.model_copy(update={"search": space, "probed": probed})

    def trial_fields(self, written: dict[str, Any]) -> dict[str, Any]:
        """What all its trials share. None of them takes the test."""
        return written | {"evaluation": self.validation.evaluation(self.env), "milestones": None}

    def checks_of(self, trial: TrainingSpec) -> list[int]:
        """In steps, rounded up to updates."""
        shares = (2**halvings for halvings in reversed(range(self.checks)))
        return [trial.algorithm.budget(-(-trial.steps // share)) for share in shares]

    def next_stop(self, trial: TrainingSpec, steps: int) -> int | None:
        """A check before the agent has begun to learn would judge by chance."""
        earliest = max(steps + 1, trial.algorithm.steps_before_learning)
        return next((s for s in self.checks_of(trial) if earliest <= s < trial.budget), None)

    def check_can_tune(self, job: TrainingSpec) -> None:
        """Refuses a job that none of its values fit, unless only its code could tell."""
        if swept := first_searched(self.search, job.swept):
            raise BadInput(f"its best value would replace the matrix's {swept}; drop that axis")
        try:
            first_accepted(self.search, partial(resolve_with, as_written(job)))
        except SpecError as error:
            if UNTRIED not in str(error) and not job.code:
                raise BadInput(f"its values do not fit this job: {error}") from None

    @property
    def stages(self) -> dict[str, Stage]:
        return {STEER: Stage("levelfleet.jobs.tune.work:steer")}

    @property
    def caps(self) -> str:
        return f"trials ({self.trials})"

    @property
    def has_scores(self) -> bool:
        return False

    @property
    def fixed_fields(self) -> tuple[str, ...]:
        fields = (name for name in type(self).model_fields if name not in _FREE)
        return (*fields, "resources.shard_size")

    def waits_for(self, reference: Reference) -> bool:
        return True

    def check_sources(self, spec_of: SpecOf) -> list[str]:
        self.check_apart(self.learnt_levels(spec_of), "trained on")
        for name, suite in self.evaluation.suites.items() if self.evaluation else ():
            played = dict.fromkeys(suite.env.ids, suite.env.levels)
            self.check_apart(played, f"played by the suite {name}")
        return super().check_sources(spec_of)

    def check_apart(self, by_game: LevelsByGame, use: str) -> None:
        """`all` is drawn from two billion seeds, and a test's sample leaves ours out."""
        ours = self.validation.levels or NO_LEVELS
        for game in self.validation.played_env(self.env).ids:
            if (theirs := by_game.get(game, NO_LEVELS)) != ALL_LEVELS and (both := ours & theirs):
                raise SpecError(f"validation.levels: {str(both)[:60]} are {use}; choose others")

    def warnings(self) -> list[str]:
        found = super().warnings()
        if not self.validation.levels:
            found.append("validation: the env has one level, so trials are scored on that one")
        with suppress(ValueError, TypeError):
            found += map(str, json.loads(self.probed))
        return found


def _check_searchable(field: str, job: TrainingSpec) -> None:
    path, section = f"search.{field[:80]}", field.partition(".")[0]
    if section not in TrainSpec.model_fields:
        for meant in flat_fields(job.to_dict()):
            if meant.startswith(_SEARCHED) and meant.partition(".")[2] == our_name_for(field):
                raise SpecError(f"{path}: unknown key; did you mean {meant!r}?")
        raise SpecError(f"{path}: {unknown_key(section, _SEARCHED)}")
    names_a_job = any(fnmatch(field, source) for source in TrainSpec.sources)
    if section not in _SEARCHED or names_a_job or field in ("env", "env.id"):
        raise SpecError(f"{path}: is no setting of a method, so it is not searched; use a matrix")
