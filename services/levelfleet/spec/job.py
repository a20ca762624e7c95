"""Resolves a spec of any kind, with every default filled in."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Union

from levelfleet.errors import SpecError
from levelfleet.spec.base import JobSpec
from levelfleet.spec.defaults import with_defaults
from levelfleet.spec.envs import as_stored
from levelfleet.spec.pipeline import resolve_pipeline
from levelfleet.spec.playing import CompareSpec, resolve_play
from levelfleet.spec.reading import apply_overrides, plain, read_file
from levelfleet.spec.references import replace_references
from levelfleet.spec.sources import check_sources
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.unused import refuse_unused
from levelfleet.spec.values import blame, check, choose

SpecSource = Union[JobSpec, Mapping[str, Any], str, "os.PathLike[str]"]
KINDS = ("train", "experts", "evaluate", "replays", "compare", "pipeline")


def load_spec(source: SpecSource, overrides: Iterable[str] | Mapping[str, Any] = ()) -> JobSpec:
    """Resolves a spec given as a mapping or as the path of a YAML or JSON file."""
    if isinstance(source, JobSpec):
        data = source.to_dict()
    elif isinstance(source, str | os.PathLike):
        data = read_file(Path(source))
    else:
        data = plain(source)
    if not isinstance(data, dict):
        raise SpecError("a spec is a mapping of fields; the least is env: {id: procgen/coinrun}")
    apply_overrides(data, overrides)
    spec = _resolve_any(data)
    refuse_unused(spec, source if isinstance(source, JobSpec) else None)
    return spec


def stored_spec(data: dict[str, Any]) -> JobSpec:
    """Resolves that of a job which was accepted, without the checks that only a new one gets."""
    return _resolve_any(as_stored(data))


def _resolve_any(data: dict[str, Any]) -> JobSpec:
    data = _without_nulls(data)
    if "matrix" in data or _kind_of(data) == "pipeline":
        return resolve_pipeline(data, _resolve)
    spec = _resolve(data)
    references = spec.references()
    if local := next((r for r in references if r.job.startswith("$")), None):
        raise SpecError(f"{local.field}: {local.job} names a job of a pipeline; here, give an id")
    if not references:
        check_sources(spec, load_spec)
    return spec


def amend(spec: JobSpec, changes: Iterable[str] | Mapping[str, Any]) -> JobSpec:
    amended = load_spec(spec, changes)
    if change := spec.first_difference(amended, spec.fixed_fields):
        raise SpecError(f"{change[0]}: cannot change once a job has begun; submit a new job")
    return amended


def with_job_ids(spec: JobSpec, ids: Mapping[str, str]) -> JobSpec:
    """A pipeline's job, with ids in place of the names of the others."""
    data = spec.to_dict()
    replace_references(data, lambda job: [ids[job[1:]] if job.startswith("$") else job])
    return stored_spec(data)


def _without_nulls(data: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if value is not None}


def _kind_of(written: dict[str, Any]) -> str:
    with blame("kind"):
        return choose(
            written.get("kind", "pipeline" if "jobs" in written else "train"), KINDS, "kind"
        )


def _resolve(written: dict[str, Any]) -> JobSpec:
    written = _without_nulls(written)
    kind = _kind_of(written)
    if kind == "compare":
        return check(CompareSpec, {"name": "comparison"} | written | {"kind": kind})
    if kind in ("evaluate", "replays"):
        return resolve_play(written, kind)
    with blame("kind"):
        TrainingSpec.refuse_unknown_keys(written)
    return check(TrainingSpec, with_defaults(written, kind))
