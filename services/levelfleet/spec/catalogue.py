"""Every agent, part, network and env that a spec can name, with its options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from pydantic_core import to_jsonable_python

from levelfleet.core.levels import LevelSet
from levelfleet.spec import registry
from levelfleet.spec.agents import PARTS, WITH_PARTS, AgentSpec, agent_names, agent_section
from levelfleet.spec.envs import env_family, resolve_env
from levelfleet.spec.networks import network_section
from levelfleet.spec.values import Section


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str
    options: dict[str, Any] = field(default_factory=dict)
    """Each with its default, on Procgen where that matters, or None."""
    ids: list[str] = field(default_factory=list)
    """Of a family of envs."""


def catalogue() -> dict[str, list[Entry]]:
    """By kind: agents, parts, networks and envs. What other packages add is included."""
    envs = []
    for family in registry.names("env_families"):
        section = env_family(family)
        ids = [f"{family}/{game}" for game in sorted(section.games())]
        options = _options(section, section.preset({"id": ids[0]}))
        envs.append(Entry(family, summary_of(section), options, ids))
    return {
        "agents": [_or_its_fault(_agent, name) for name in agent_names()],
        "parts": [Entry(name, summary_of(_part(name)), _options(_part(name))) for name in PARTS],
        "networks": [_or_its_fault(_network, n) for n in registry.names("networks")],
        "envs": envs,
    }


def _agent(name: str) -> Entry:
    section = agent_section(name)
    preset, summary = next(iter(section.presets.values()), {}), summary_of(section)
    if "procgen" in section.presets:
        preset = section.preset(resolve_env("procgen/coinrun"), False, {})
    if name in WITH_PARTS:
        base, part, options = WITH_PARTS[name]
        preset = preset | {part: _options(_part(part), options)}
        summary = f"{base} with {part}. {summary_of(_part(part))}"
    options = _options(section, preset)
    return Entry(name, summary, {n: v for n, v in options.items() if n not in section.never_uses})


def _network(name: str) -> Entry:
    return Entry(name, summary_of(section := network_section(name)), _options(section))


def _or_its_fault(describe: Callable[[str], Entry], name: str) -> Entry:
    try:
        return describe(name)
    except ValueError as error:
        return Entry(name, str(error))


def _part(name: str) -> type[Section]:
    return get_args(AgentSpec.model_fields[name].annotation)[0]


def summary_of(section: type[Section]) -> str:
    return (section.__doc__ or "").strip().partition("\n")[0]


def _options(section: type[Section], preset: Mapping[str, Any] = {}) -> dict[str, Any]:
    fields = section.model_fields
    defaults = {name: None if f.is_required() else f.default for name, f in fields.items()}
    options = {**defaults, **preset}
    options = {n: str(v) if isinstance(v, LevelSet) else v for n, v in options.items()}
    return to_jsonable_python({n: v for n, v in options.items() if n not in ("name", "id")})
