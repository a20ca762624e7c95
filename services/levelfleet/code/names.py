"""`module:name`, which stands wherever a spec names users' code."""

import re
from typing import Any

from levelfleet.core.errors import BadInput, TaskError

HOW_TO_TRUST = "if you trust it, give trust_code=True, or --trust-code to a command"
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_NAME = re.compile(f"{_DOTTED}:{_DOTTED}")
_WITH_A_DOT = re.compile(rf"({_DOTTED}?)(?:\.py)?\.(?!py$)([^\W\d]\w*)")
_MENTION = re.compile(rf"(?:gym/)?({_DOTTED}) *: *[\w./-]+", re.IGNORECASE)


class CodeError(BadInput, TaskError):
    """Users' code cannot be found, imported or used as the spec says."""


def is_code_name(value: object) -> bool:
    """Whether it is meant as one. No built-in name has a colon."""
    return isinstance(value, str) and ":" in value


def split(name: str) -> tuple[str, str]:
    module, _, attribute = (part.strip() for part in name.partition(":"))
    if module.endswith(".py") or "/" in module:
        meant = module.removesuffix(".py").rpartition("/")[2]
        raise CodeError(f"name the module and not its file, as in '{meant}:{attribute}'")
    if not _NAME.fullmatch(f"{module}:{attribute}"):
        raise CodeError(f"{name[:100]!r} is not of the form module:name, as in 'idea:Net'")
    return module, attribute


def with_colon(text: str) -> str | None:
    """`idea:Net` from `idea.Net`."""
    return ":".join(match.groups()) if (match := _WITH_A_DOT.fullmatch(text)) else None


def module_in(text: str) -> str | None:
    """That of `module:name`, or of an env's id such as `gym/module:Env-v0`."""
    return match[1] if (match := _MENTION.fullmatch(text.strip())) else None


def acts_by_users_code(fields: dict[str, Any]) -> bool:
    """From a policy's header, or the spec of its job. Losses and wrappers play no part in it."""
    network, agent = (fields.get("network") or {}).get("name"), fields.get("algorithm")
    has_own_policy = fields.get("policy", "own") == "own"
    agent = agent["name"] if isinstance(agent, dict) else agent
    return is_code_name(network) or (has_own_policy and is_code_name(agent))
