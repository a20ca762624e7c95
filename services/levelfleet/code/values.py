"""Writes values as Python expressions, and tells whether a value that was made anew is the same."""

import argparse
import base64
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import itertools
import logging
import math
import random
import re
import sys
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from levelfleet.code.names import CodeError
from levelfleet.code.sources import cells_of, file_of, is_own

Write = Callable[[Any], str]
_LISTED = 256
"""Larger arrays are written as bytes."""
_REDUCED = (
    *(range, slice, bytearray, decimal.Decimal, fractions.Fraction, collections.Counter),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
)
_BOOKKEEPING = re.compile(
    r"__(module|name|qualname|dict|weakref|doc|annotations|slotnames|orig_bases|parameters"
    r"|dataclass_fields|signature|type_params|pydantic_(?!fields_)\w+)__"
    r"|_abc_impl|_value2member_map_|_backward_cls|_np_random"
)
_COMPILED = "_torchdynamo_orig_callable"
"""What torch.compile has wrapped. The rest of its wrapper is caches."""
MISSING: Any = object()


def importable(value: Any) -> tuple[str, str] | None:
    """The module and the name by which another process finds it."""
    home = "numpy" if is_a(value, "numpy.ufunc") else lookup(value, "__module__")
    if not isinstance(home, str) or home == "__main__" or home not in sys.modules:
        return None
    if getattr(sys.modules[home.partition(".")[0]], "__spec__", None):
        for name in (lookup(value, key) for key in ("__qualname__", "__name__")):
            if isinstance(name, str) and lookup(sys.modules[home], name) is value:
                return home, name
    return None


def public_name(value: Any) -> tuple[str, str] | None:
    """As `importable`, by the shortest way: torch.nn and not torch.nn.modules.linear."""
    if not (found := importable(value)):
        return None
    parts = found[0].split(".")
    for module in (parts[0].lstrip("_"), *itertools.accumulate(parts, "{}.{}".format)):
        held = getattr(sys.modules.get(module), "__dict__", {})
        # The standard library's private modules, such as _operator, have public ones.
        if held.get(found[1]) is value and (module in found[0]):
            return module, found[1]
    return found


def lookup(start: Any, path: str) -> Any:
    with suppress(Exception):  # a dict with attributes raises KeyError
        return functools.reduce(getattr, path.split("."), start)
    return MISSING


def is_a(value: Any, name: str) -> bool:
    """It imports nothing: if the library is not there yet, neither are its objects."""
    module, _, attribute = name.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), attribute, ()))


def literal(value: Any) -> str | None:
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    plain = type(value) in (bool, int, float, str, bytes, type(None), type(...))
    return repr(value) if plain else None


def expression(value: Any, write: Write) -> str | None:
    """One that makes it, but for what `state` adds. `write` gives those of its parts."""

    def call(maker: Any, /, *arguments: Any, **options: Any) -> str:
        named = [f"{key}={write(each)}" for key, each in options.items()]
        named = named if all(map(str.isidentifier, options)) else [f"**{write(options)}"]
        return f"{write(maker)}({', '.join([*map(write, arguments), *named])})"

    kind = type(value)
    if kind in (list, tuple):
        items = ", ".join(map(write, value))
        return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    if kind is dict:
        return "{" + ", ".join(f"{write(key)}: {write(each)}" for key, each in value.items()) + "}"
    if kind in (set, frozenset):
        return call(kind, sorted(value, key=_rank))
    if kind is collections.OrderedDict:
        return call(kind, dict(value))
    if kind is collections.defaultdict:
        return call(kind, value.default_factory, dict(value))
    if kind is collections.deque:
        return call(kind, list(value), value.maxlen)
    if kind is functools.partial:
        return call(kind, value.func, *value.args, **value.keywords)
    if kind in (staticmethod, classmethod):
        return call(kind, value.__func__)
    if kind is property:
        return call(kind, value.fget, value.fset, value.fdel)
    if kind is complex:
        return call(kind, value.real, value.imag)
    if kind in _REDUCED:
        return call(kind, *value.__reduce_ex__(3)[1])
    if isinstance(value, enum.Enum):
        named = (value.name or "").isidentifier()
        return f"{write(kind)}.{value.name}" if named else call(kind, value.value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return call(lookup(kind, "_make"), list(value))
    if isinstance(value, PurePath):
        return call(kind, str(value))
    if kind is re.Pattern:
        return call(re.compile, value.pattern, value.flags)
    if isinstance(value, logging.Logger):
        return call(logging.getLogger, *([value.name] if value.parent else []))
    if kind is typing.TypeVar:
        return call(kind, value.__name__, *value.__constraints__, bound=value.__bound__)
    if (generic := typing.get_origin(value)) and (arguments := typing.get_args(value)):
        generic = typing.Union if generic is types.UnionType else generic
        return f"{write(generic)}[{', '.join(map(write, arguments))}]"
    if value is type(None):
        return "type(None)"
    if kind in (types.MethodType, types.BuiltinMethodType) and value.__self__ is not None:
        # A method of a global generator must stay one of that generator.
        modules = (sys.modules.get(name) for name in ("random", "numpy.random"))
        owner = next((m for m in modules if lookup(m, value.__name__) is value), value.__self__)
        return f"{write(owner)}.{value.__name__}"
    if kind is random.Random:
        return call(kind)
    if attributes(value) is not None:
        plain = kind in (argparse.Namespace, types.SimpleNamespace, object)
        return call(kind) if plain else f"object.__new__({write(kind)})"
    return _of_library(value, write, call)


def _of_library(value: Any, write: Write, call: Callable[..., str]) -> str | None:
    kind, (numpy, torch) = type(value), (sys.modules.get(name) for name in ("numpy", "torch"))

    def packed(data: Any) -> str:
        return f"bytearray({call(base64.b64decode, base64.b64encode(data.tobytes()))})"

    if is_a(value, "numpy.dtype"):
        return f"{write(numpy)}.dtype({write(value.descr if value.names else str(value))})"
    if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)):
        dtype = write(value.dtype if value.dtype.names else str(value.dtype))
        if value.dtype.hasobject:
            return None
        if value.size <= _LISTED and value.dtype.char in "?bBhHiIlLqQefdFDUS":
            made = f"{write(numpy)}.array({write(value.tolist())}, {dtype})"
            made += f".reshape({value.shape})" * (not value.size)
        else:
            made = f"{write(numpy)}.frombuffer({packed(value)}, {dtype}).reshape({value.shape})"
        return made if kind is numpy.ndarray else f"{made}[()]"
    if is_a(value, "numpy.random.Generator"):
        return f"{write(kind)}({call(type(value.bit_generator))})"
    if is_a(value, "numpy.random.RandomState") or is_a(value, "torch.Generator"):
        return call(kind, *([str(value.device)] if hasattr(value, "device") else []))
    if is_a(value, "torch.dtype"):
        return write(torch) + str(value).removeprefix("torch")
    if is_a(value, "torch.device") or is_a(value, "torch.Size"):
        return call(kind, list(value) if isinstance(value, tuple) else str(value))
    if torch and kind is torch.Tensor and value.layout is torch.strided and not value.requires_grad:
        dtype, shape = write(value.dtype), tuple(value.shape)
        if value.numel() <= _LISTED:
            made = f"{write(torch)}.tensor({write(value.tolist())}, dtype={dtype})"
            made += f".reshape({shape})" * (not value.numel())
        else:
            data = value.cpu().contiguous().flatten().view(torch.uint8).numpy()
            made = f"{write(torch)}.frombuffer({packed(data)}, dtype={dtype}).reshape({shape})"
        return made + f".to('{value.device}')" * (not value.is_cpu)
    is_layer = is_a(value, "torch.nn.Module") and not value.state_dict()
    if is_layer or is_a(value, "gymnasium.Space") or is_a(value, "gym.Space"):
        # These keep their arguments under the same names. Making one shows whether this one does.
        known = [key for key in inspect.signature(kind).parameters if key != "seed"]
        options = {key: getattr(value, key) for key in known if hasattr(value, key)}
        if isinstance(options.get("spaces"), dict):  # as pairs, which are not sorted
            options["spaces"] = list(options["spaces"].items())
        try:
            made = kind(**options)
            alike = same(value, made, {}) if is_layer else value == made
        except (TypeError, ValueError, AssertionError):
            return None
        return call(kind, **options) if alike else None
    return None


def state(value: Any) -> tuple[str, Any] | None:
    """For a random generator, a statement that restores it, and the value for that statement."""
    if type(value) is random.Random:
        return "{}.setstate({})", value.getstate()
    if is_a(value, "numpy.random.Generator"):
        return "{}.bit_generator.state = {}", value.bit_generator.state
    if is_a(value, "numpy.random.RandomState") or is_a(value, "torch.Generator"):
        return "{}.set_state({})", value.get_state()
    return None


def attributes(value: Any) -> dict[str, Any] | None:
    """Of an object that is no more than they are: a namespace, a dataclass or the user's own."""
    kinds = [kind for kind in type(value).__mro__ if kind.__module__ not in ("abc", "typing")][:-1]
    for kind in kinds:
        own = is_own(file_of(sys.modules.get(kind.__module__))) or kind.__module__ == "__main__"
        known = kind in (argparse.Namespace, argparse._AttributeHolder, types.SimpleNamespace)
        if not (own or known or dataclasses.is_dataclass(kind)):
            return None
    held = dict(getattr(value, "__dict__", {}))
    for key, slot in (item for kind in kinds for item in vars(kind).items()):
        if inspect.ismemberdescriptor(slot) and key != "__dict__" and hasattr(value, key):
            held[key] = getattr(value, key)
    return held


def refusal(value: Any) -> CodeError:
    advice = "make it inside the function or class that uses it, or pass plain values as options"
    if is_a(value, "torch.nn.Module") or is_a(value, "torch.Tensor"):
        advice = (
            "make it inside your class, and load any trained weights there from a file that is "
            "named under `code`"
        )
    return CodeError(f"this {type(value).__name__} cannot be written as source; {advice}")


def members(value: Any) -> dict[str, Any]:
    """What may have been set on a class or a function since it was defined."""
    held = dict(getattr(value, "__dict__", {}))
    if isinstance(value, types.FunctionType):
        held |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    return {key: each for key, each in held.items() if not _BOOKKEEPING.fullmatch(key)}


def same(old: Any, new: Any, twins: dict[int, Any]) -> bool:
    """`twins` has, by the id of an old object, the new one that is taken to be the same."""
    if old is new or twins.get(id(old), old) is new:
        return True
    if literal(old) or literal(new):
        return literal(old) == literal(new)
    if inspect.isfunction(old) and hasattr(old, _COMPILED) and hasattr(new, _COMPILED):
        return same(getattr(old, _COMPILED), getattr(new, _COMPILED), twins)
    pairs = [_parts(old), _parts(new)]
    if isinstance(old, types.FunctionType) and isinstance(new, types.FunctionType):
        before, after = cells_of(old), cells_of(new)  # those that became globals are written out
        for parts, cells in zip(pairs, (before, after), strict=True):
            parts += [cells[name] for name in before if name in after]
    twins = twins | {id(old): new}  # for those that hold themselves
    return len(pairs[0]) == len(pairs[1]) and all(
        same(one, other, twins) for one, other in zip(*pairs, strict=True)
    )


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind in (list, tuple, dict, set, frozenset):
        items = sorted(value, key=_rank) if kind in (set, frozenset) else value
        return [kind, *items, *(value.values() if kind is dict else ())]
    if inspect.ismodule(value) or importable(value):
        return [id(value)]
    if isinstance(value, type | types.FunctionType):
        name = re.sub(r".*<locals>\.|__\d+\b", "", value.__qualname__)
        held = sorted(members(value).items(), key=lambda item: item[0])
        if isinstance(value, type):
            return [name, value.__bases__, held]
        return [name, held]
    if is_a(value, "torch.Tensor"):
        return [kind, str(value.dtype), value.tolist()]
    parts = [kind, members(value)]
    parts += [lookup(value, key) for key in ("__func__", "fget", "fset", "fdel")]
    with suppress(Exception):  # an object that cannot be taken apart is told by its type
        if not isinstance(reduced := value.__reduce_ex__(4), str):
            parts += [*reduced[1:3], *(list(each or ()) for each in reduced[3:5])]
    return parts


def _rank(value: Any) -> str:
    """An order for a set's items that is the same in every process."""
    if isinstance(value, tuple | frozenset):
        ranks = map(_rank, value)
        return repr(sorted(ranks) if isinstance(value, frozenset) else list(ranks))
    return re.sub(r" at 0x\w+|(__main__|submitted)\.", "", repr(value))
