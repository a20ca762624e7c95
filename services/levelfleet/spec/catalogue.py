"""All that a spec can name or hold, with its options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_jsonable_python

from levelfleet.core.levels import LevelSet
from levelfleet.spec import registry
from levelfleet.spec.agents import agent_names, agent_section
from levelfleet.spec.base import job_kind
from levelfleet.spec.curriculum import CurriculumPhase, PLRSpec
from levelfleet.spec.envs import env_family, resolve_env
from levelfleet.spec.networks import network_section
from levelfleet.spec.parts import part_section
from levelfleet.spec.playing import EvaluationSpec, Suite
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.training import Resources, WandbSpec
from levelfleet.spec.values import Section

_SECTIONS: dict[str, type[Section]] = {
    "resources": Resources,
    "evaluation": EvaluationSpec,
    "suites": Suite,
    "sampler": PLRSpec,  # has the options of every sampler
    "phases": CurriculumPhase,
    "wandb": WandbSpec,
    "schedule": Schedule,
}


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str
    options: dict[str, Any] = field(default_factory=dict)
    """Each with its default, on Procgen where that matters, or None."""
    ids: list[str] = field(default_factory=list)
    """Of a family of envs."""
    descriptions: dict[str, str] = field(default_factory=dict)
    """Of each option."""


def catalogue() -> dict[str, list[Entry]]:
    """By kind: agents, parts, networks, envs, jobs, and the other sections of a spec.

    What other packages add is included.
    """
    sections = _SECTIONS | {
        name: section
        for kind in registry.BUILT_IN["job_kinds"]
        for name, section in job_kind(kind).sections.items()
    }
    return {
        "agents": [_or_its_fault(_agent, name) for name in agent_names()],
        "parts": [_or_its_fault(_part, name) for name in registry.names("parts")],
        "networks": [_or_its_fault(_network, name) for name in registry.names("networks")],
        "envs": [_or_its_fault(_family, name) for name in registry.names("env_families")],
        "jobs": [_or_its_fault(_kind, name) for name in registry.names("job_kinds")],
        "sections": [_entry(name, section) for name, section in sections.items()],
    }


def _agent(name: str) -> Entry:
    section = agent_section(name)
    preset = next(iter(section.presets.values()), {})
    if "procgen" in section.presets:
        preset = section.preset(resolve_env("procgen/coinrun"), False, {})
    entry = _entry(name, section, preset, ["name", *section.never_uses])
    for part, options in getattr(section, "with_parts", {}).items():
        entry.options[part] = (found := _part(part, options)).options
        entry.descriptions[part] = found.summary
    return entry


def _part(name: str, preset: Mapping[str, Any] = {}) -> Entry:
    return _entry(name, part_section(name), preset)


def _network(name: str) -> Entry:
    return _entry(name, network_section(name), left_out=["name"])


def _family(name: str) -> Entry:
    section = env_family(name)
    ids = [f"{name}/{game}" for game in sorted(section.games())]
    return replace(_entry(name, section, section.preset({"id": ids[0]}), ["id"]), ids=ids)


def _kind(name: str) -> Entry:
    return _entry(name, job_kind(name), {"kind": name})


def _or_its_fault(describe: Callable[[str], Entry], name: str) -> Entry:
    try:
        return describe(name)
    except ValueError as error:
        return Entry(name, str(error))


def summary_of(section: type[Section]) -> str:
    return (section.__doc__ or "").strip().partition("\n")[0]


def _entry(
    name: str, section: type[Section], preset: Mapping[str, Any] = {}, left_out: Sequence[str] = ()
) -> Entry:
    fields, described = section.model_fields, section.descriptions()
    defaults = {n: None if f.is_required() else f.default for n, f in fields.items()}
    options = {
        n: value for n, value in {**defaults, **preset}.items() if n not in (*left_out, "probed")
    }
    descriptions = {n: described.get(n, "") for n in options}
    return Entry(name, summary_of(section), plain_defaults(options), [], descriptions)


def plain_defaults(value: Any) -> Any:
    """As a spec would spell them."""
    if isinstance(value, dict):
        return {name: plain_defaults(each) for name, each in value.items()}
    return str(value) if isinstance(value, LevelSet) else to_jsonable_python(value)
