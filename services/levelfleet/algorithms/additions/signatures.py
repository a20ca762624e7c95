"""Tells requests from options. As with pytest's fixtures, a request has no default."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from torch import nn

from levelfleet.algorithms.parts.base import Part
from levelfleet.code.names import CodeError

_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def parameters(function: Callable[..., Any], skipped: int = 0) -> dict[str, bool]:
    """Whether each is required, by name. A `**` stands for any other."""
    found = {}
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD:
            found["**"] = False
        elif each.kind in _NAMED and index >= skipped:
            found[each.name] = each.default is each.empty
    return found


def init_parameters(kind: type, skipped: int = 1) -> dict[str, bool]:
    """Those that it passes on to a base class through `**` are included."""
    found: dict[str, bool] = {}
    for base in kind.__mro__:
        if "__init__" in vars(base) and base not in (nn.Module, object):
            found.pop("**", None)
            found = parameters(vars(base)["__init__"], skipped) | found
            if "**" not in found:
                break
    return found


def option_parameters(target: Any) -> dict[str, bool]:
    """Of the function that a loss's or a bonus's options go to."""
    if not isinstance(target, type):
        return parameters(target)
    if issubclass(target, Part):
        return parameters(target.build, 1)
    return init_parameters(target)


def method_of(name: str, kind: type) -> Callable[..., Any]:
    """That which calling one of its objects runs."""
    method = "forward" if issubclass(kind, nn.Module) else "__call__"
    if not any(method in vars(base) for base in kind.__mro__ if base is not nn.Module):
        raise CodeError(f"{name} needs a method {method}")
    return getattr(kind, method)
