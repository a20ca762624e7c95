"""Protobuf messages as plain dataclasses."""

from dataclasses import fields
from typing import Any, TypeVar

_T = TypeVar("_T")


def from_message(kind: type[_T], message: Any, **converted: Any) -> _T:
    """Fills a dataclass from the fields of the same names. An unset optional becomes None."""
    described = message.DESCRIPTOR.fields_by_name
    names = (field.name for field in fields(kind) if field.name not in converted)  # type: ignore[arg-type]
    values = {
        name: None
        if described[name].has_presence and not message.HasField(name)
        else getattr(message, name)
        for name in names
    }
    return kind(**values, **converted)
