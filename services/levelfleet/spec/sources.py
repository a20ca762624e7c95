"""Checks a spec against those of the jobs that it names, so that no mismatch waits for hours."""

from collections.abc import Callable, Mapping, Sequence

from levelfleet.errors import BadInput, SpecError
from levelfleet.levels.sets import ALL_LEVELS, NO_LEVELS, LevelSet
from levelfleet.spec.base import JobSpec
from levelfleet.spec.envs import EnvSpec, unlike_spaces
from levelfleet.spec.networks import Heads
from levelfleet.spec.playing import MAIN_SUITE, CompareSpec, EvaluateSpec, PlaySpec
from levelfleet.spec.references import UPLOAD_PREFIX, Reference
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import suggest

SpecOf = Callable[[str], JobSpec]
LevelsByGame = Mapping[str, LevelSet]

_KINDS = {
    "reuse": ("experts",),
    "init_from": ("train", "experts"),
    "policy": ("train", "experts"),
    "evaluations": ("evaluate", "train"),
    "replays": ("replays",),
    "experts": ("experts",),
}
_FREE_FOR_EXPERTS = ("env.levels", "env.frame_stack", "env.max_episode_steps", "env.fit_spaces")


def check_sources(spec: JobSpec, spec_of: SpecOf) -> list[str]:
    """Refuses what cannot work, and returns warnings."""
    for reference in spec.references():
        try:
            _check_source(spec, reference, spec_of(reference.job))
        except BadInput as error:
            raise SpecError(f"{reference.field}: {error}") from None
    warnings = []
    if isinstance(spec, TrainingSpec) and spec.evaluation:
        trained = trained_levels(spec, spec_of)
        for name, suite in spec.evaluation.suites.items():
            if suite.held_out:
                warnings += check_held_out(
                    f"evaluation.suites.{name}", suite.env, trained, spec.envs
                )
    if isinstance(spec, EvaluateSpec) and spec.held_out and spec.references():
        source = spec_of(spec.references()[0].job)
        if isinstance(source, TrainingSpec):
            check_held_out("held_out", spec.env, trained_levels(source, spec_of), source.envs)
    return warnings


def trained_levels(spec: TrainingSpec, spec_of: SpecOf) -> dict[str, LevelSet]:
    """Every level that a policy learns from: in any phase, in replays, or before `init_from`."""
    played = spec.envs if spec.algorithm.learns_from_its_envs else ()
    parts = [(env.id, env.levels) for env in played]
    for reference in spec.references():
        source = spec_of(reference.job)
        if isinstance(source, TrainingSpec):
            parts += trained_levels(source, spec_of).items()
        elif isinstance(source, PlaySpec):
            parts.append((source.env.id, source.env.levels))
    found: dict[str, LevelSet] = {}
    for game, levels in parts:
        found[game] = found.get(game, NO_LEVELS) | levels
    return found


def repeats_starts(env: EnvSpec, trained: LevelsByGame, trained_in: Sequence[EnvSpec]) -> bool:
    """Whether every seed begins an episode that training has met."""
    variants = [other.variant for other in trained_in if other.id == env.id] or [env.variant]
    return env.id in trained and not env.has_unseen_starts and env.variant in variants


def seen_levels(env: EnvSpec, trained: LevelsByGame, trained_in: Sequence[EnvSpec]) -> LevelSet:
    """Those that are not held out."""
    return (
        ALL_LEVELS if repeats_starts(env, trained, trained_in) else trained.get(env.id, NO_LEVELS)
    )


def check_held_out(
    field: str, env: EnvSpec, trained: LevelsByGame, trained_in: Sequence[EnvSpec]
) -> list[str]:
    seen = trained.get(env.id, NO_LEVELS)
    if seen == ALL_LEVELS:
        return [f"{field}: the training levels are unlimited, so nothing is held out"]
    if repeats_starts(env, trained, trained_in):
        return [f"{field}: every seed of {env.id} repeats a training start, so nothing is held out"]
    if env.levels != ALL_LEVELS and (overlap := env.levels & seen):
        raise SpecError(
            f"{field}: levels {str(overlap)[:60]} are trained on, so they are not held out; "
            "choose others, write levels: all, or set held_out: false"
        )
    return []


def _check_source(spec: JobSpec, reference: Reference, source: JobSpec) -> None:
    field = reference.field
    job = "that file" if reference.job.startswith(UPLOAD_PREFIX) else f"job {reference.job}"
    kinds = _KINDS[field.rpartition(".")[2]]
    if source.kind not in kinds:
        raise BadInput(f"{job} is of kind {source.kind}, and must be of {' or '.join(kinds)}")
    if isinstance(spec, CompareSpec):
        return _check_suite(spec.suite, job, source)
    assert isinstance(spec, TrainingSpec | PlaySpec) and isinstance(source, TrainingSpec | PlaySpec)
    if reason := unlike_spaces(source.env, spec.env):
        raise BadInput(f"{job} is for {source.env.id}, which does not fit {spec.env.id}: {reason}")
    cross = isinstance(spec, EvaluateSpec) and spec.cross
    adapts = isinstance(spec, EvaluateSpec) and spec.adapt
    if adapts and isinstance(source, TrainingSpec) and source.algorithm.heads != Heads():
        raise BadInput(f"adapt trains with PPO, which cannot go on from {source.algorithm.name}")
    if field == "reuse":
        paths = [path for path in source.fixed_fields if path not in ("reuse", "init_from")]
        _check_equal(spec, job, source, paths, "env.levels", "network.dropout")
    elif field == "init_from":
        paths = [
            "kind",
            "env.frame_stack",
            "env.fit_spaces",
            "network",
            *["env.id"] * (spec.kind == "experts"),
        ]
        _check_equal(spec, job, source, paths, "network.dropout")
        assert isinstance(spec, TrainingSpec) and isinstance(source, TrainingSpec)
        if spec.algorithm.heads[:3] != source.algorithm.heads[:3]:
            raise BadInput(f"{job} has other skills or macros, and so another network")
    elif source.kind == "experts":
        if reference.steps is not None:
            raise BadInput("only a train job has policies by step")
        if not cross:  # an expert knows one level, as that level looks in its own env
            _check_equal(spec, job, source, ["env"], *_FREE_FOR_EXPERTS)
        if (
            isinstance(spec, PlaySpec)
            and not cross
            and (missing := spec.env.levels - source.env.levels)
        ):
            raise BadInput(
                f"{job} has no expert for levels {str(missing)[:60]}; it has "
                f"{str(source.env.levels)[:60]}. With cross: true, every expert plays every level"
            )
    elif cross:
        raise BadInput(f"cross is for an experts job, and {job} has one policy")
    elif reference.steps and reference.job.startswith("$") and isinstance(source, TrainingSpec):
        update = source.algorithm.steps_per_update
        steps = -(-reference.steps // update) * update
        if steps > source.budget or not (steps == source.budget or source.keeps_policy(steps)):
            raise BadInput(f"{job} keeps no policy of step {reference.steps:,}; see its milestones")


def _check_equal(
    spec: JobSpec, job: str, source: JobSpec, paths: Sequence[str], *ignored: str
) -> None:
    if change := spec.first_difference(source, paths, ignored):
        path, ours, theirs = change
        raise BadInput(f"{job} has {path}: {theirs}, and this one has {ours}; make them equal")


def _check_suite(suite: str | None, job: str, source: JobSpec) -> None:
    suites = [MAIN_SUITE]
    if isinstance(source, TrainingSpec):
        if not source.evaluation:
            raise BadInput(f"{job} has no evaluation section; name a job that evaluates it")
        suites = list(source.evaluation.suites)
        if not suite and sum(each.held_out for each in source.evaluation.suites.values()) > 1:
            raise BadInput(f"{job} has several held-out suites; set suite to one of them")
    if suite and suite not in suites:
        raise BadInput(f"{job} has no suite {suite[:60]!r}; {suggest(suite, suites)}")
