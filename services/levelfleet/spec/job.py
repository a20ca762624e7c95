"""Resolves a spec of any kind, with every default filled in."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Union

from levelfleet.code.running import current, one_snapshot
from levelfleet.core.errors import SpecError
from levelfleet.spec import registry
from levelfleet.spec.base import JobSpec, job_kind
from levelfleet.spec.code import UNTRIED
from levelfleet.spec.envs import as_stored
from levelfleet.spec.reading import apply_overrides, plain, read_file, read_overrides
from levelfleet.spec.references import replace_names, replace_references
from levelfleet.spec.values import blame, choose
from levelfleet.spec.workspace import Workspace

SpecSource = Union[JobSpec, Mapping[str, Any], str, "os.PathLike[str]"]
_NEW_CODE = "submit a new job, which can start from its policy with init_from"
_FIXED_OPTIONS = "what your code is given cannot change once a job has begun; submit a new job"
Overrides = Iterable[str] | Mapping[str, Any]

_workspace: ContextVar[Workspace | None] = ContextVar("workspace", default=None)


def load_spec(source: SpecSource, overrides: Overrides = ()) -> JobSpec:
    """As `levelfleet.load_spec`, but with no home in which to look up the names of jobs."""
    return load_in(Workspace(folder_of(source)), source, overrides)


def folder_of(source: SpecSource) -> Path:
    if not isinstance(source, str | os.PathLike):
        return Path.cwd()
    return Path(os.path.abspath(os.path.expanduser(source))).parent  # noqa: PTH100, PTH111


def load_in(workspace: Workspace | None, source: SpecSource, overrides: Overrides = ()) -> JobSpec:
    """Without a workspace, it reads and imports none of users' code."""
    name_of = workspace.script.name if workspace else None
    if isinstance(source, JobSpec):
        data = source.to_dict()
    elif isinstance(source, str | os.PathLike):
        data = read_file(Path(source))
    else:
        data = plain(source, name_of=name_of)
    if not isinstance(data, dict):
        raise SpecError("a spec is a mapping of fields; the least is env: {id: procgen/coinrun}")
    if isinstance(overrides, Mapping):
        overrides = plain(overrides, name_of=name_of)
    apply_overrides(data, overrides)
    with one_snapshot if workspace else nullcontext():
        # A running job has its snapshot already.
        spec = _resolve_alone(data, None if current() else workspace)
    spec.refuse_unused(source if isinstance(source, JobSpec) else None)
    return spec


def stored_spec(data: dict[str, Any]) -> JobSpec:
    """Resolves that of an accepted job, without its code or the checks that only a new one gets."""
    return _resolve_alone(as_stored(data), None)


def kind_of(written: Mapping[str, Any]) -> str:
    kind = written.get("kind")
    if kind is None:
        kind = "train" if written.get("jobs") is None else "pipeline"
    with blame("kind"):
        job_kind(kind := choose(kind, registry.names("job_kinds", kind), "kind"))
    return kind


def resolve_job(written: dict[str, Any], earlier: Mapping[str, JobSpec] = {}) -> JobSpec:
    """`earlier` are the jobs before it in its pipeline."""
    written = {key: value for key, value in written.items() if value is not None}
    written["kind"] = kind_of(written)
    section = job_kind("pipeline" if "matrix" in written else written["kind"])
    written = section.in_pipeline(written, earlier)
    if (workspace := _workspace.get()) and workspace.id_of:
        replace_names(written, section.sources, workspace.id_of)
    if not (section.runs_code and workspace):
        return section.resolve(written)
    with workspace.entered(written, earlier) as with_code:
        return section.resolve(with_code)


def _resolve_alone(written: dict[str, Any], workspace: Workspace | None) -> JobSpec:
    token = _workspace.set(workspace)
    try:
        references = (spec := resolve_job(written)).references()
    finally:
        _workspace.reset(token)
    if local := next((r for r in references if r.job.startswith("$")), None):
        raise SpecError(f"{local.field}: {local.job} names a job of a pipeline; here, give an id")
    if not references:
        spec.check_sources(load_spec)
    return spec


def amend(spec: JobSpec, changes: Overrides, is_fork: bool = False) -> JobSpec:
    """The spec with changes that its job, or a fork of it, can go on under."""
    if any(field.partition(".")[0] == "code" for field in read_overrides(changes)):
        raise SpecError(f"code: a job keeps the code that it began with; {_NEW_CODE}")
    try:
        amended = load_in(None, spec, changes)
    except SpecError as error:
        raise SpecError(str(error).replace(UNTRIED, _FIXED_OPTIONS)) from None
    fixed = [f for f in spec.fixed_fields if not (is_fork and f in spec.free_in_a_fork)]
    if change := spec.first_difference(amended, fixed):
        raise SpecError(f"{change[0]}: cannot change once a job has begun; submit a new job")
    return amended


def with_job_ids(spec: JobSpec, ids: Mapping[str, str]) -> JobSpec:
    """A pipeline's job, with ids in place of the names of the others."""
    data = spec.to_dict()
    replace_references(
        data, spec.sources, lambda job: [ids[job[1:]] if job.startswith("$") else job]
    )
    return stored_spec(data)
