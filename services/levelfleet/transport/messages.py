"""Protobuf messages as plain dataclasses."""

from dataclasses import fields
from functools import cache
from typing import Any, TypeVar

_T = TypeVar("_T")


def from_message(kind: type[_T], message: Any, **converted: Any) -> _T:
    """Fills a dataclass from the fields of the same names. An unset optional becomes None."""
    return kind(**values_for(kind, message) | converted)


def values_for(kind: Any, message: Any) -> dict[str, Any]:
    values = dict(_unset_values(kind, message.DESCRIPTOR))
    for field, value in message.ListFields():
        if field.name in values:
            values[field.name] = value
    return values


@cache
def _unset_values(kind: Any, descriptor: Any) -> dict[str, Any]:
    described = (descriptor.fields_by_name[field.name] for field in fields(kind))
    return {field.name: None if field.has_presence else field.default_value for field in described}
