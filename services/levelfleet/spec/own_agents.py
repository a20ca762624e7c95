"""The spec class of a user's own agent. It is made from what a probe stored, with no import."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, create_model

from levelfleet.spec import registry
from levelfleet.spec.code import facts, probed, read_options, unless_empty
from levelfleet.spec.values import FieldProblem, suggest

_OWN = "levelfleet.algorithms.own"
PLAIN_BASES = {"Agent": f"{_OWN}.spec:OwnAgentSpec", "BaseAgent": f"{_OWN}.spec:OwnBaseAgentSpec"}
"""The specs of agents that rest on none that has a name."""

_Option = Annotated[Any, AfterValidator(lambda value: read_options({"": value})[""])]


def probe_agent(name: str, stored: Any) -> str:
    return probed(stored, name, lambda: registry.implementation(f"{_OWN}.probes:agent")(name))


def policy_of(name: str, probe: str, base: Any) -> str:
    return registry.own(f"{name}.policy_class") if facts(probe)["has_policy"] else base.policy


def with_own_case(probe: str, written: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of overrides come in lower case, and after those that they replace."""
    options = facts(probe)["options"]
    spelt = {option.lower(): option for option in options} | {each: each for each in options}
    return {spelt.get(key, key): value for key, value in written.items()}


def own_section(name: str, probe: str, base: Any, written: Mapping[str, Any]) -> Any:
    """The `base` spec class, with a field for each of the agent's own options that is written."""
    required: dict[str, bool] = facts(probe)["options"]
    known = [*required, *base.known_keys()]
    if unknown := next((key for key in written if key not in (*known, "probed")), None):
        raise FieldProblem(f"algorithm.{unknown[:60]}", f"unknown key; {suggest(unknown, known)}")
    options = tuple(key for key in required if required[key] or key in written)
    return _section(base, policy_of(name, probe, base), options)


@lru_cache(maxsize=256)
def _section(base: Any, policy: str, options: tuple[str, ...]) -> Any:
    fields: dict[str, Any] = dict.fromkeys(options, (_Option, ...))
    section: Any = create_model(
        base.__name__, __base__=base, probed=(str, unless_empty("")), **fields
    )
    section.implementation, section.policy = f"{_OWN}.agents:make_agent", policy
    section.own_options = options
    return section
