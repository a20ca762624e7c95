"""A JSON Schema of specs, for editors. `load_spec` has the last word, and takes more spellings."""

from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from levelfleet.spec import registry
from levelfleet.spec.agents import agent_section
from levelfleet.spec.base import job_kind
from levelfleet.spec.catalogue import catalogue, summary_of
from levelfleet.spec.curriculum import SAMPLERS
from levelfleet.spec.envs import env_family
from levelfleet.spec.networks import network_section
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import Section

Schema = dict[str, Any]

_NUMBER = {"type": ["number", "string"], "pattern": r"^([-+.0-9]|auto$)"}  # as in 25M or 5m
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_SECTIONS = {
    "EnvSpec": "env",
    "AgentSpec": "algorithm",
    "NetworkSpec": "network",
    "SamplerSpec": "sampler",
}
_SUITE_FLAGS = {"held_out": {"type": "boolean"}, "on_training_levels": {"type": "boolean"}}


def spec_schema() -> Schema:
    known = catalogue()
    ids = [each for family in known["envs"] for each in family.ids]
    env = _fields(map(env_family, registry.names("env_families"))) | {
        "id": {"type": "string", "examples": ids}
    }
    names = registry.names("job_kinds")
    kinds = {name: job_kind(name) for name in names if name != "pipeline"}
    matrix = {"type": "object", "additionalProperties": {"type": "array", "minItems": 1}}
    job = _by_name("kind", kinds, kind={"enum": names}, matrix=matrix)
    job["properties"]["jobs"] = {"type": "object", "additionalProperties": {"$ref": "#"}}
    working = [entry.name for entry in known["agents"] if entry.options]
    networks = [entry.name for entry in known["networks"] if entry.options]
    return job | {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Levelfleet job spec",
        "type": "object",
        "definitions": {
            "env": _object(env, "string") | {"examples": ids},
            "suite": _object(env | _SUITE_FLAGS | {"env": _ref("env")}, "null"),
            "algorithm": _by_name("name", {name: agent_section(name) for name in working}),
            "network": _by_name("name", {name: network_section(name) for name in networks}),
            "sampler": _by_name("name", SAMPLERS),
        },
    }


def _by_name(key: str, sections: Mapping[str, type[Section]], **extra: Schema) -> Schema:
    """A name alone, or a mapping whose other fields depend on that name."""
    names = {"enum": list(sections)}
    cases = [
        {
            "if": {"properties": {key: {"const": name}}, "required": [key]},
            "then": {"propertyNames": {"enum": [*section.model_fields, *extra]}},
        }
        for name, section in sections.items()
    ]
    fields = _fields(sections.values()) | {key: names} | extra
    return _object(fields, "string") | {"allOf": cases, "anyOf": [names, {"type": "object"}]}


def _object(fields: Schema, *other_types: str) -> Schema:
    return {"type": ["object", *other_types], "properties": fields, "additionalProperties": False}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _fields(sections: Iterable[type[Section]]) -> Schema:
    """Where sections differ on a field, any of their forms will do."""
    forms: dict[str, list[Schema]] = {}
    for section in sections:
        for name, field in section.model_fields.items():
            schema = _of_type(field.annotation, field.metadata)
            if not field.is_required() and field.default is not None:
                schema = schema | {"default": to_jsonable_python(field.default, fallback=str)}
            if schema not in forms.setdefault(name, []):
                forms[name].append(schema)
    return {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}


def _of_type(kind: Any, notes: Iterable[Any] = ()) -> Schema:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _of_type(inner[0], [*inner[1:], *notes])
    if origin in (Union, UnionType):
        return {"anyOf": [_of_type(each, notes if each is not NoneType else ()) for each in inner]}
    if origin is tuple:
        return {"items": _of_type(inner[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": _of_type(inner[1])}
    if kind in (int, float):
        limits = (each for n in notes for each in (n.metadata if isinstance(n, FieldInfo) else [n]))
        return _NUMBER | {
            word: getattr(limit, name)
            for limit in limits
            for name, word in _BOUNDS.items()
            if hasattr(limit, name)
        }
    for note in notes:
        if choices := getattr(getattr(note, "func", None), "keywords", {}).get("known"):
            return {"enum": list(choices)}
    if isinstance(kind, type) and issubclass(kind, Section):
        return _of_section(kind)
    return {bool: {"type": "boolean"}, NoneType: {"type": "null"}}.get(kind, {})


def _of_section(section: type[Section]) -> Schema:
    if name := (_SECTIONS | {"Suite": "suite"}).get(section.__name__):
        return _ref(name)
    # Most can be switched on with `true`, and macros can be listed.
    others = ("number", "string") if section is Schedule else ("boolean", "array")
    return _object(_fields([section]), *others) | {"description": summary_of(section)}
