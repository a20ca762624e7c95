"""Several jobs in one file: matrices are expanded, and `$name` references are matched up."""

import json
import math
import re
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from copy import deepcopy
from fnmatch import fnmatch
from functools import partial
from graphlib import CycleError, TopologicalSorter
from itertools import chain, product
from typing import Any, NamedTuple

from levelfleet.core.errors import SpecError, UnknownJob
from levelfleet.spec.base import MAX_NAME_LENGTH, JobSpec, job_kind
from levelfleet.spec.job import kind_of, resolve_job
from levelfleet.spec.reading import SHORT_FORMS, apply_overrides
from levelfleet.spec.references import references_in, replace_names, replace_references
from levelfleet.spec.registry import BUILT_IN
from levelfleet.spec.training import MULTI_GAME, TrainingSpec
from levelfleet.spec.values import as_list, blame, blame_job, suggest

MAX_JOBS = 500
_NOT_A_METHOD = ("seed", "env.id", "env.mode")
_OF_A_METHOD = ("algorithm", "network", "sampler", "env", "phases", "precision")


Point = dict[str, Any]
"""Where a job lies in the matrices: dotted fields and their values."""


class _Job(NamedTuple):
    key: str
    point: Point
    written: dict[str, Any]


def expand(written: dict[str, Any], stem_of: Callable[[str], Any]) -> dict[str, JobSpec]:
    """`stem_of` gives the start of a job's name, from its key."""
    shared, entries = _points(written.get("matrix"), "matrix"), written.get("jobs")
    if not isinstance(entries, dict) or not entries:
        raise SpecError("jobs: must be a mapping from names to job specs")

    drafts = {key: _drafts(key, entry, shared) for key, entry in entries.items()}
    _check_count(sum(map(len, drafts.values())))
    for draft in chain(*drafts.values()):
        _refuse_bare_keys(draft, drafts)
    expanded: dict[str, list[_Job]] = {}
    specs: dict[str, JobSpec] = {}
    for key in _in_order(drafts):
        linked = [job for draft in drafts[key] for job in _link(draft, expanded)]
        _check_count(len(specs) + len(linked))
        numbered = (job._replace(key=f"{key}.{n}") for n, job in enumerate(linked, start=1))
        expanded[key] = list(numbered) if len(linked) > 1 else linked
        for job in expanded[key]:
            if job.key in specs or (job.key != key and job.key in drafts):
                raise SpecError(f"jobs.{job.key}: is also a job of {key}'s matrix; rename it")
            handed_down = ("priority", *["code"] * _spec_class(job.written).runs_code)
            defaults = {field: written[field] for field in handed_down if field in written}
            spec = _resolve_job(key, defaults | job.written, specs)
            specs[job.key] = _labelled(spec, job, stem_of(key))
    return specs


def _check_count(jobs: int) -> None:
    if jobs > MAX_JOBS:
        raise SpecError(f"matrix: the pipeline expands to more than the limit of {MAX_JOBS} jobs")


def _points(matrix: Any, path: str) -> list[Point]:
    if matrix is None:
        return [{}]
    if not isinstance(matrix, dict) or not all(v and isinstance(v, list) for v in matrix.values()):
        raise SpecError(f"{path}: must map fields to lists of values, as in {{seed: [0, 1, 2]}}")
    _check_count(math.prod(map(len, matrix.values())))
    for field, values in matrix.items():
        if len({json.dumps(value, default=str) for value in values}) < len(values):
            raise SpecError(f"{path}.{field[:60]}: lists a value twice")
    return [dotted(dict(zip(matrix, values, strict=True))) for values in product(*matrix.values())]


def dotted(fields: dict[str, Any]) -> Point:
    """Opens sections, so that choosing a game or an agent leaves their other options alone."""
    point: Point = {}
    for field, value in fields.items():
        if field in SHORT_FORMS:
            section = value if isinstance(value, dict) else {SHORT_FORMS[field]: value}
            point |= {f"{field}.{key}": inner for key, inner in section.items()}
        else:
            point[field] = value
    return point


def _fill_in(written: dict[str, Any], point: Point) -> None:
    """Sets those of the point's fields that the job has, and does not set itself."""
    own, spec_class = dotted(written), _spec_class(written)
    for field, value in point.items():
        top = field.partition(".")[0]
        is_of_others = top not in spec_class.model_fields and any(
            top in other.model_fields for other in _built_in_kinds() if not other.gathers
        )
        is_of_others |= top == "code" and not spec_class.runs_code
        if not is_of_others and own.get(field) is None:
            apply_overrides(written, {field: value})


def _drafts(key: str, entry: Any, shared: list[Point]) -> list[_Job]:
    if not re.fullmatch(r"[a-z0-9_][a-z0-9_.-]{0,59}", key):
        raise SpecError(f"jobs.{key[:60]}: a job's name here is up to 60 letters, digits, _ and -")
    if not isinstance(entry, dict) or "jobs" in entry or entry.get("kind") == "pipeline":
        raise SpecError(f"jobs.{key}: must be the spec of one job")
    own = _points(entry.get("matrix"), f"jobs.{key}.matrix")
    if twice := own[0].keys() & shared[0].keys():
        raise SpecError(f"jobs.{key}.matrix.{min(twice)}: the pipeline's matrix already sets it")
    _check_count(len(shared) * len(own))
    drafts = []
    with blame_job(key):
        for outer, inner in product([{}] if _spec_class(entry).gathers else shared, own):
            written = {name: deepcopy(value) for name, value in entry.items() if name != "matrix"}
            apply_overrides(written, inner)
            _fill_in(written, outer)
            is_training = issubclass(_spec_class(written), TrainingSpec)
            if is_training and (written.get("search") or written.get("tuned_by")):
                written["swept"] = [*outer, *inner]
            drafts.append(_Job(key, outer | inner, written))
    return drafts


def _spec_class(written: dict[str, Any]) -> type[JobSpec]:
    return job_kind(kind_of(written))


def _built_in_kinds() -> Iterator[type[JobSpec]]:
    return map(job_kind, BUILT_IN["job_kinds"])


def _names_a_job(field: str) -> bool:
    return any(fnmatch(field, each) for kind in _built_in_kinds() for each in kind.sources)


def _needs(job: _Job) -> list[str]:
    with blame(f"jobs.{job.key}"):
        references = references_in(job.written, _spec_class(job.written).sources)
    return list(dict.fromkeys(each.job[1:] for each in references if each.job.startswith("$")))


def _refuse_bare_keys(job: _Job, keys: Container[str]) -> None:
    """Without its $, a key would name the job that an earlier run of this file left in the home."""

    def refuse(name: str) -> str:
        if name != job.key and name in keys:
            raise SpecError(f"write ${name} for this pipeline's job, or an id for any other")
        raise UnknownJob(name)

    with blame_job(job.key):
        replace_names(job.written, _spec_class(job.written).sources, refuse)


def _in_order(drafts: dict[str, list[_Job]]) -> list[str]:
    graph = {key: [need for job in jobs for need in _needs(job)] for key, jobs in drafts.items()}
    for key, needs in graph.items():
        if unknown := next((need for need in needs if need not in drafts), None):
            raise SpecError(f"jobs.{key}: there is no job ${unknown}; {suggest(unknown, drafts)}")
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        raise SpecError(f"jobs: these wait for each other: {', '.join(error.args[1])}") from None


def _link(draft: _Job, expanded: dict[str, list[_Job]]) -> list[_Job]:
    """One job for each choice of the jobs that it names, among those at its point in the matrix.

    A kind that gathers takes all of them at once.
    """
    choices: list[tuple[Point, dict[str, list[str]]]] = [(draft.point, {})]
    spec_class = _spec_class(draft.written)
    for need in _needs(draft):
        if spec_class.gathers:
            choices[0][1][f"${need}"] = [f"${job.key}" for job in expanded[need]]
            continue
        choices = [
            (_inherited(job.point) | point, chosen | {f"${need}": [f"${job.key}"]})
            for point, chosen in choices
            for job in expanded[need]
            if all(point.get(field, v) == v for field, v in _inherited(job.point).items())
        ]
        if not choices:
            raise SpecError(f"jobs.{draft.key}: no job of ${need} has {_describe(draft.point)}")
        _check_count(len(choices))
    linked = [_Job(draft.key, point, deepcopy(draft.written)) for point, _ in choices]
    for job, (_, chosen) in zip(linked, choices, strict=True):
        replace_references(job.written, spec_class.sources, partial(_chosen_for, chosen))
        if not spec_class.gathers:
            # Evaluations keep one seed, so that every run takes the same test.
            taken = ("env.id", "env.mode", *["seed"] * issubclass(spec_class, TrainingSpec))
            _fill_in(job.written, {f: value for f, value in job.point.items() if f in taken})
        if search := expanded.get(str(draft.written.get("tuned_by")).strip()[1:]):
            _take_method(job, search[0].point.keys() - draft.point.keys())
    return linked


def _take_method(job: _Job, fields: Container[str]) -> None:
    """A search's best values belong to the method at its point, which the job is named after."""
    for field, value in job.point.items():
        if field in fields and field not in _NOT_A_METHOD and field.startswith(_OF_A_METHOD):
            apply_overrides(job.written, {field: value})


def _chosen_for(chosen: dict[str, list[str]], name: str) -> list[str]:
    return chosen.get(name, [name])


def _inherited(point: Point) -> Point:
    """A source's choice of its own sources is not the same field as ours."""
    return {f"source {f}" if _names_a_job(f) else f: value for f, value in point.items()}


def _describe(point: Point) -> str:
    def word(field: str, value: Any) -> str:
        if field.endswith((".id", ".name")) or _names_a_job(field.removeprefix("source ")):
            return "+".join(str(each).rpartition("/")[2].lstrip("$") for each in as_list(value))
        return f"{field.rpartition('.')[2]}={value}"

    return " ".join(word(field, value) for field, value in point.items())


def _labelled(spec: JobSpec, job: _Job, stem: Any) -> JobSpec:
    """With a name and a method that say where in the matrix it is, unless it has its own."""

    def label(start: str, point: Point) -> str:
        text = f"{stem or start} {_describe(point)}".strip()[:MAX_NAME_LENGTH]
        return "".join(character if character.isprintable() else " " for character in text)

    labels = {"name": label(spec.name, job.point)}
    if isinstance(spec, TrainingSpec):
        left_out = _NOT_A_METHOD if stem else (*_NOT_A_METHOD, "algorithm.name", "sampler.name")
        point = {field: value for field, value in job.point.items() if field not in left_out}
        if stem and "env.id" in job.point and spec.env.has_several_games:
            stem = f"{stem} {MULTI_GAME}"  # the axis may hold its games one by one, too
        labels["method"] = label(spec.method, point)
    return spec.model_copy(update={k: v for k, v in labels.items() if job.written.get(k) is None})


class _Outside(Exception):
    """A job that only the cluster knows."""


def _resolve_job(key: str, written: dict[str, Any], earlier: dict[str, JobSpec]) -> JobSpec:
    def spec_of(job: str) -> JobSpec:
        if not job.startswith("$"):
            raise _Outside
        return earlier[job[1:]]

    with blame_job(key), suppress(_Outside):
        (spec := resolve_job(written, earlier)).check_sources(spec_of)
    return spec
