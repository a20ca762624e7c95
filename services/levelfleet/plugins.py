"""Finds what other packages add through entry points, and the code that a spec names."""

from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from levelfleet.errors import TaskError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_T = TypeVar("_T")


@cache
def entry_points(kind: str) -> dict[str, "EntryPoint"]:
    """`kind` is agents, networks or envs."""
    from importlib import metadata

    return {point.name: point for point in metadata.entry_points(group=f"levelfleet.{kind}")}


def names(kind: str, built_in: Mapping[str, Any], wanted: object = None) -> list[str]:
    """Those that are known. Packages are not searched if `wanted` is built in, as that is slow."""
    added = () if str(wanted) in built_in else map(str.lower, entry_points(kind))
    return list(dict.fromkeys([*built_in, *added]))


def section(kind: str, name: str, base: type[_T]) -> type[_T]:
    """The class that declares a plug-in's options."""
    point = next(point for key, point in entry_points(kind).items() if key.lower() == name)
    try:
        loaded = point.load()
    except Exception as error:
        raise ValueError(f"the plug-in {point.value} cannot be loaded: {error!r}") from None
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise ValueError(f"the plug-in {point.value} must be a subclass of {base.__name__}")
    return loaded


def implementation(path: str) -> Any:
    """From `module:name`, as a spec's class gives it. No spec's own text ever comes here."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise TaskError(f"cannot load {path}: {error}; install it on every node") from None
