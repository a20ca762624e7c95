"""Looks at users' losses, bonuses and agents, once, where a job is submitted."""

import inspect
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from torch import nn

from levelfleet.algorithms.additions.signatures import (
    init_parameters,
    method_of,
    option_parameters,
    parameters,
)
from levelfleet.algorithms.agent import Agent
from levelfleet.algorithms.base import BaseAgent
from levelfleet.algorithms.parts.base import Part
from levelfleet.code.names import CodeError
from levelfleet.code.running import load
from levelfleet.policies.policy import Policy
from levelfleet.spec.agents import agent_names, agent_section, base_section
from levelfleet.spec.own_parts import REQUESTS, SIZES, OwnPartSpec
from levelfleet.spec.values import Section, suggest


def part(name: str, role: str, options: Collection[str]) -> dict[str, Any]:
    """What it asks for in each role. `check_requests` judges that, as it depends on the agent."""
    target = _loaded(name)
    if isinstance(target, nn.Module):
        raise CodeError(f"{name} is a module that is already made; name its class")
    if not callable(target):
        raise CodeError(f"{name} is a {type(target).__name__}, and not a function or a class")
    is_class, taken = isinstance(target, type), option_parameters(target)
    is_part = is_class and issubclass(target, Part)
    requests = () if is_part else SIZES if is_class else REQUESTS
    _check_options(name, taken, options, requests)
    missing = [each for each in taken if taken[each] and each not in options]
    if not is_class:
        return {"is_part": False, role: missing}
    if needed := next((each for each in missing if each not in requests), None):
        also = "" if is_part else f"; its __init__ can ask only for {', '.join(SIZES)}"
        raise CodeError(f"{name} needs the option {needed!r}{also}")
    methods = {} if is_part else {role: method_of(name, target)}
    if methods and role == "bonuses" and inspect.isfunction(getattr(target, "loss", None)):
        methods["losses"] = target.loss
    asked = {r: [n for n, needs in parameters(m, 1).items() if needs] for r, m in methods.items()}
    return {"is_part": is_part, **asked}


def _check_options(
    name: str, taken: dict[str, bool], options: Collection[str], requests: Collection[str]
) -> None:
    if reserved := taken.keys() & OwnPartSpec.model_fields:
        raise CodeError(
            f"{name} cannot have a parameter {min(reserved)!r}, which the spec keeps for itself; "
            "its result is multiplied by the weight for you"
        )
    known = [each for each in taken if each != "**" and not (taken[each] and each in requests)]
    for key in options:
        if taken.get(key) and key in requests:
            raise CodeError(f"{name} asks for {key!r}; to make that an option, give it a default")
        if key not in known and "**" not in taken:
            hint = suggest(key, ["weight", *known])
            raise CodeError(f"{name} has no option {key[:60]!r}; {hint}")


def agent(name: str) -> dict[str, Any]:
    """The spec that it rests on, whether it has a policy of its own, and its own options."""
    kind = _loaded(name)
    if not (isinstance(kind, type) and issubclass(kind, BaseAgent)):
        raise CodeError(
            f"{name} must be a subclass of an agent such as levelfleet.algorithms.ppo.agent.PPO, "
            "of Agent or of BaseAgent; name a function under algorithm.losses"
        )
    if inspect.isabstract(kind):
        raise CodeError(f"{name} needs a method {min(kind.__abstractmethods__)}")
    if not list(inspect.signature(kind).parameters):
        raise CodeError(f"{name}.__init__ must take `setup`, and pass it to super().__init__")
    base, policy = _base_of(kind), kind.policy_class
    is_policy = isinstance(policy, type) and issubclass(policy, Policy)
    if not is_policy and (policy is not None or base == "BaseAgent"):
        raise CodeError(f"{name} must set policy_class to a subclass of levelfleet.Policy")
    section, options = base_section(base), init_parameters(kind, skipped=2)
    for option in options:
        if option in section.model_fields:
            advice = f"leave it out of __init__, and read self.spec.{option}"
            raise CodeError(f"{name} inherits the option {option!r}; {advice}")
        is_taken = option in (*section.known_keys(), "probed") or hasattr(section, option)
        if is_taken or option.startswith("_"):
            raise CodeError(f"{name} cannot have an option {option!r}; give it another name")
    return {"base": base, "has_policy": is_policy, "options": options}


def _base_of(kind: type) -> str:
    """The nearest of its base classes that has a name. Of those for one class, the first."""
    names: dict[str, str] = {}
    for name in agent_names():
        with suppress(ValueError):  # a broken plug-in
            names.setdefault(getattr(agent_section(name), "implementation", ""), name)
    paths = (f"{base.__module__}:{base.__qualname__}" for base in kind.__mro__)
    plain = "Agent" if issubclass(kind, Agent) else "BaseAgent"
    return next(filter(None, map(names.get, paths)), plain)


def _loaded(name: str) -> Any:
    if isinstance(target := load(name), type) and issubclass(target, Section):
        raise CodeError(
            f"{name} is a spec class, which only an installed plug-in can have; name the class "
            "that does the work, and give it its options as keyword arguments"
        )
    return target
