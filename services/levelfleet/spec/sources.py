"""Checks a spec against those of the jobs that it names, so that no mismatch waits for hours."""

from collections.abc import Callable, Mapping

from levelfleet.errors import BadInput, SpecError
from levelfleet.levels.sets import ALL_LEVELS, NO_LEVELS, LevelSet
from levelfleet.spec.base import JobSpec
from levelfleet.spec.envs import EnvSpec, unlike_spaces
from levelfleet.spec.playing import EvaluateSpec, PlaySpec
from levelfleet.spec.references import Reference
from levelfleet.spec.training import TrainingSpec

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
_SAME_NETWORK = ("kind", "env.id", "env.frame_stack", "env.full_action_space", "network")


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
                warnings += check_held_out(f"evaluation.suites.{name}", suite.env, trained)
    if isinstance(spec, EvaluateSpec) and spec.held_out and spec.references():
        source = spec_of(spec.references()[0].job)
        if isinstance(source, TrainingSpec):
            check_held_out("held_out", spec.env, trained_levels(source, spec_of))
    return warnings


def trained_levels(spec: TrainingSpec, spec_of: SpecOf) -> dict[str, LevelSet]:
    """Every level that a policy learns from: in any phase, in replays, or before `init_from`."""
    parts = [(env.id, env.levels) for env in spec.envs]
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


def check_held_out(field: str, env: EnvSpec, trained: LevelsByGame) -> list[str]:
    seen = trained.get(env.id, NO_LEVELS)
    if seen == ALL_LEVELS:
        return [f"{field}: the training levels are unlimited, so nothing is held out"]
    if env.levels != ALL_LEVELS and (overlap := env.levels & seen):
        raise SpecError(
            f"{field}: levels {str(overlap)[:60]} are trained on, so they are not held out; "
            "choose others, write levels: all, or set held_out: false"
        )
    return []


def _check_source(spec: JobSpec, reference: Reference, source: JobSpec) -> None:
    field, job = reference.field, f"job {reference.job}"
    kinds = _KINDS[field.rpartition(".")[2]]
    if source.kind not in kinds:
        raise BadInput(f"{job} is of kind {source.kind}, and must be of {' or '.join(kinds)}")
    if field == "evaluations":
        if isinstance(source, TrainingSpec) and not source.evaluation:
            raise BadInput(f"{job} has no evaluation section; name a job that evaluates it")
        return
    assert isinstance(spec, TrainingSpec | PlaySpec) and isinstance(source, TrainingSpec | PlaySpec)
    if field in ("reuse", "init_from"):
        paths = _SAME_NETWORK
        if field == "reuse":
            paths = tuple(set(source.fixed_fields) - {"reuse", "init_from"})  # type: ignore[assignment]
        if change := spec.first_difference(source, paths, ("env.levels", "network.dropout")):
            path, ours, theirs = change
            raise BadInput(f"{job} has {path}: {theirs}, and this one has {ours}; make them equal")
    elif reason := unlike_spaces(source.env, spec.env):
        raise BadInput(f"{job} is for {source.env.id}, which does not fit {spec.env.id}: {reason}")
    if source.kind == "experts" and isinstance(spec, PlaySpec):
        if reference.steps is not None:
            raise BadInput("only a train job has policies by step")
        if isinstance(spec, EvaluateSpec) and spec.cross:
            return
        if spec.env.id != source.env.id or (missing := spec.env.levels - source.env.levels):
            which = f"levels {str(missing)[:60]}" if spec.env.id == source.env.id else spec.env.id
            raise BadInput(
                f"{job} has no expert for {which}; it has {source.env.id}, levels "
                f"{str(source.env.levels)[:60]}. With cross: true, every expert plays every level"
            )
    elif isinstance(spec, EvaluateSpec) and spec.cross:
        raise BadInput(f"cross is for an experts job, and {job} has one policy")
