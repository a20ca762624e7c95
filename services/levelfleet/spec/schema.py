"""A JSON Schema of specs, for editors. `load_spec` has the last word, and takes more spellings."""

from collections.abc import Callable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from levelfleet.spec.agents import AgentSpec, BaseAgentSpec, agent_section
from levelfleet.spec.base import JobSpec, job_kind
from levelfleet.spec.catalogue import catalogue, plain_defaults
from levelfleet.spec.code import CodeSpec
from levelfleet.spec.curriculum import SAMPLERS, SamplerSpec
from levelfleet.spec.envs import EnvSpec, env_family
from levelfleet.spec.networks import NetworkSpec, network_section
from levelfleet.spec.parts import part_section
from levelfleet.spec.playing import Suite
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import Section

Schema = dict[str, Any]

_NUMBER = {"type": ["number", "string"], "pattern": r"^([-+.0-9]|auto$)"}  # as in 25M or 5m
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_MATRIX = {
    "description": "Runs the job once for each combination of the values of these fields.",
    "type": "object",
    "additionalProperties": {"type": "array", "minItems": 1},
}


class _AsWritten(GenerateJsonSchema):
    """Describes specs as users write them, with short forms and without what presets fill in."""

    def generate_inner(self, schema: Any) -> Schema:
        # Pydantic gives a bound its own name where a validator comes before it.
        return {_BOUNDS.get(k, k): v for k, v in super().generate_inner(schema).items()}

    def int_schema(self, schema: Any) -> Schema:
        return super().int_schema(schema) | _NUMBER

    def float_schema(self, schema: Any) -> Schema:
        return super().float_schema(schema) | _NUMBER

    def str_schema(self, schema: Any) -> Schema:
        return {}  # every scalar is read as text

    def tuple_schema(self, schema: Any) -> Schema:
        return {"items": super().tuple_schema(schema)["items"]}  # one item may stand alone

    def model_schema(self, schema: Any) -> Schema:
        section, made = schema["cls"], super().model_schema(schema)
        if section is CodeSpec:
            return {"type": ["string", "array", "object"], "items": {"type": "string"}}
        for name, description in section.descriptions().items():
            made["properties"][name]["description"] = description
        # Most can be switched on with `true`, and macros can be listed.
        others = ["number", "string"] if section is Schedule else ["boolean", "array"]
        return made | {"type": ["object", *others], "additionalProperties": False}

    def field_is_required(self, field: Any, total: bool) -> bool:
        return False

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def encode_default(self, dft: Any) -> Any:
        return plain_defaults(dft)


def spec_schema() -> Schema:
    known = catalogue()

    def working(kind: str, find: Callable[[str], type[Section]]) -> dict[str, type[Section]]:
        return {entry.name: find(entry.name) for entry in known[kind] if entry.options}

    choices: dict[type[Section], dict[str, type[Section]]] = {
        JobSpec: working("jobs", job_kind),
        EnvSpec: working("envs", env_family),
        BaseAgentSpec: working("agents", agent_section),
        NetworkSpec: working("networks", network_section),
        SamplerSpec: dict(SAMPLERS),
    }
    sections: list[Any] = [Suite, *choices]
    sections += [each for named in choices.values() for each in named.values()]
    parts = working("parts", part_section)
    references, made = models_json_schema(
        [(section, "validation") for section in (*sections, *parts.values())],
        ref_template="#/definitions/{model}",
        schema_generator=_AsWritten,
    )
    keys = {each: references[each, "validation"]["$ref"].rpartition("/")[2] for each in sections}
    alone = {section: made["$defs"].pop(key) for section, key in keys.items()}
    for agent in (each for each in alone if issubclass(each, AgentSpec)):
        alone[agent]["properties"] |= {
            name: {"anyOf": [references[part, "validation"], {"type": "null"}]}
            for name, part in parts.items()
        }

    def form(section: type[Section], **changes: Schema) -> Schema:
        fields = alone[section]["properties"]
        changed = {name: fields.get(name, {}) | change for name, change in changes.items()}
        return alone[section] | {"type": "object", "properties": fields | changed}

    def by_name(base: type[Section], key: str = "name", **extra: Schema) -> list[Schema]:
        names: dict[type[Section], list[str]] = {}
        for name, section in choices[base].items():
            names.setdefault(section, []).append(name)
        return [form(each, **{key: {"enum": names[each]}}, **extra) for each in names]

    one = {"type": "string", "examples": [each for entry in known["envs"] for each in entry.ids]}
    ids = {"anyOf": [one, {"type": "array", "items": {"type": "string"}, "minItems": 1}]}
    envs, suite = choices[EnvSpec].values(), alone[Suite]["properties"]
    forms = {
        JobSpec: by_name(JobSpec, "kind", matrix=_MATRIX),
        EnvSpec: [ids, *(form(family, id=ids) for family in envs)],
        Suite: [{"type": "null"}, *(form(family, **suite) for family in envs)],
    }
    for base in choices:
        forms.setdefault(base, [{"enum": list(choices[base])}, *by_name(base)])
    own = {"type": "string", "pattern": ":"}  # its options are known only to the code
    for base in (BaseAgentSpec, NetworkSpec):
        forms[base] += [own, {"type": "object", "properties": {"name": own}, "required": ["name"]}]
    forms[NetworkSpec].append({"type": "null"})  # for an agent that has none
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Levelfleet job spec",
        "allOf": [references[JobSpec, "validation"]],
        "definitions": made["$defs"] | {keys[base]: {"anyOf": forms[base]} for base in forms},
    }
