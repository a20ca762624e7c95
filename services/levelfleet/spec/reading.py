"""Turns a file, text or Python object into plain, bounded data.

YAML scalars stay text here, and each field reads its own. That keeps YAML 1.1's guesses away:
`5e-4` is not a string, `010` is not octal, and a job named `no` is not false.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from pathlib import Path
from typing import Any

import yaml

from levelfleet.errors import SpecError
from levelfleet.levels.sets import LevelSet

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 16
MAX_VALUES = 110_000
# Above MAX_BYTES, because a resolved spec may spell out levels that came as Python numbers.
MAX_CHARACTERS = 4 * MAX_BYTES

SHORT_FORMS = {"algorithm": "name", "network": "name", "sampler": "name", "env": "id"}
_NULLS = ("", "~", "null", "Null", "NULL")
# UTF-32 comes first, as its mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TOO_DEEP = f"the spec is nested more than {MAX_DEPTH} deep"
_TOO_MANY = (
    f"the spec holds more than {MAX_VALUES:,} values, counting each use of an alias; "
    "write long runs of levels as ranges"
)
_TOO_LONG = f"the spec holds more than {MAX_CHARACTERS:,} characters, counting each use of an alias"


class _Unquoted(str):
    """A scalar that was written without quotes, and so may be meant as a number or a flag."""


class _Pairs(list[tuple[Any, Any]]):
    """A mapping as it was written, duplicates included."""


def read_file(path: Path) -> Any:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SpecError(f"cannot read the spec {str(path)[:200]}: {reason}") from None
    return read_bytes(data)


def read_bytes(data: bytes, limit: int = MAX_BYTES) -> Any:
    if len(data) > limit:
        raise SpecError(f"the spec is larger than the limit of {limit // 1024**2} MiB")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise SpecError(
            f"the spec is not valid {error.encoding} at byte {error.start}; save it as UTF-8"
        ) from None
    return read_text(text)


def read_text(text: str) -> Any:
    try:
        parsed = json.loads(
            text, object_pairs_hook=_Pairs, parse_int=_Unquoted, parse_float=_Unquoted
        )
    except RecursionError:
        raise SpecError(_TOO_DEEP) from None
    except ValueError:
        parsed = _parse_yaml(text)
    return plain(parsed)


def plain(value: Any) -> Any:
    """A copy made of dicts, lists and scalars, with lower-case keys, within the limits."""
    remaining, characters = MAX_VALUES, MAX_CHARACTERS

    def text(value: str, path: tuple[str, ...]) -> str:
        nonlocal characters
        characters -= len(value)
        if characters < 0:
            raise SpecError(_TOO_LONG)
        if re.search("[\ud800-\udfff]", value):
            raise SpecError(f"{_field(path)}: holds characters that are not text")
        return value

    def copy(value: Any, path: tuple[str, ...], depth: int) -> Any:
        nonlocal remaining
        remaining -= 1
        if remaining < 0:
            raise SpecError(_TOO_MANY)
        if depth > MAX_DEPTH:
            raise SpecError(_TOO_DEEP)
        if hasattr(value, "tolist"):  # NumPy's arrays and scalars
            value = value.tolist()
        if isinstance(value, str | LevelSet):
            return text(str(value) if isinstance(value, LevelSet) else value, path)
        if isinstance(value, int) and value.bit_length() > 128:  # too long even to print
            raise SpecError(f"{_field(path)}: this number is too large")
        if value is None or isinstance(value, Number):
            return value
        if isinstance(value, range) and value.step == 1 and value:
            return "-".join(str(copy(end, path, depth)) for end in (value[0], value[-1]))
        if isinstance(value, _Pairs | Mapping):
            merged: dict[str, Any] = {}
            own: dict[str, Any] = {}
            for written, item in value.items() if isinstance(value, Mapping) else value:
                if not isinstance(written, str):
                    raise SpecError(f"{_field(path)}: keys must be names")
                key = text(written, path).strip()
                key = key if "options" in path else key.lower()  # those are a constructor's own
                if key in own:
                    raise SpecError(f"{_field((*path, key))}: duplicate key; keep one of them")
                item = copy(item, (*path, key), depth + 1)
                if key == "<<" and isinstance(item, dict):
                    merged.update(item)
                else:
                    own[key] = item
            return merged | own
        if isinstance(value, Iterable) and not isinstance(value, bytes):
            return [copy(item, path, depth + 1) for item in value]
        raise SpecError(f"{_field(path)}: cannot hold a {type(value).__name__}")

    return copy(value, (), 0)


def typed(value: Any) -> Any:
    """For values that no field reads: unquoted numbers, true and false become what they spell."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    if not isinstance(value, _Unquoted):
        return value
    if re.fullmatch(r"[-+]?(\d{1,30}\.?\d*|\.\d+)([eE][-+]?\d+)?", value, re.ASCII):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return {"true": True, "false": False}.get(value.lower(), str(value))


def _field(path: tuple[str, ...]) -> str:
    return ".".join(key[:60] for key in path) or "the spec"


def read_overrides(overrides: Iterable[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Dotted fields and their values, given as `a.b=value` texts or as a mapping."""
    if isinstance(overrides, Mapping):
        return plain(overrides)
    return dict(map(_pair, [overrides] if isinstance(overrides, str) else overrides))


def apply_overrides(data: dict[str, Any], overrides: Iterable[str] | Mapping[str, Any]) -> None:
    for path, value in read_overrides(overrides).items():
        *parents, last = path.split(".")
        if len(parents) > MAX_DEPTH:
            raise SpecError(_TOO_DEEP)
        section = data
        for key in parents:
            child = section.get(key)
            if not isinstance(child, dict):
                # Opens the short forms, `algorithm: ppo` and `env: procgen/maze`.
                label = SHORT_FORMS.get(key)
                child = section[key] = {label: child} if label and child is not None else {}
            section = child
        section[last] = value


def _pair(override: str) -> tuple[str, Any]:
    path, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", path):
        raise SpecError(f"cannot read the override {override[:60]!r}; write it as a.b=value")
    path = path.lower()
    if path == "name":
        return path, text
    try:
        return path, read_text(text)
    except SpecError as error:
        raise SpecError(f"{path}: {error}") from None


def _parse_yaml(text: str) -> Any:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        events = _bounded(yaml.parse(text, Loader=loader))
        documents = [
            _node(next(events), events, {}, 0)
            for event in events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tabs = "; indent with spaces, not tabs" if re.search(r"^ *\t", text, re.M) else ""
        raise SpecError(f"line {line} is not valid YAML or JSON: {error.problem}{tabs}") from None
    except (yaml.YAMLError, UnicodeError):
        raise SpecError("the spec holds characters that are not text; save it as UTF-8") from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise SpecError("the file holds several YAML documents; a spec is one")
    return documents[0] if documents else None


def _bounded(events: Iterable[yaml.Event]) -> Iterator[yaml.Event]:
    for count, event in enumerate(events):
        if count > 2 * MAX_VALUES:
            raise SpecError(_TOO_MANY)
        yield event


def _node(event: Any, events: Iterator[yaml.Event], anchors: dict[str, Any], depth: int) -> Any:
    """Builds one value. Aliases share their target, so a bomb only unfolds inside `plain`."""
    line = event.start_mark.line + 1
    if depth > MAX_DEPTH:
        raise SpecError(_TOO_DEEP)
    if isinstance(event, yaml.AliasEvent):
        if event.anchor not in anchors:
            raise SpecError(f"line {line}: the alias *{event.anchor} has no finished anchor")
        return anchors[event.anchor]
    if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|seq|map)", event.tag):
        raise SpecError(f"line {line}: the YAML tag {event.tag} is not allowed in a spec")
    value: Any
    if isinstance(event, yaml.ScalarEvent):
        value = event.value
        if not event.style:
            value = None if value in _NULLS else _Unquoted(value)
    else:
        value = []
        while not isinstance(child := next(events), yaml.CollectionEndEvent):
            value.append(_node(child, events, anchors, depth + 1))
        if isinstance(event, yaml.MappingStartEvent):
            value = _Pairs(zip(value[::2], value[1::2], strict=True))
    if event.anchor:
        anchors[event.anchor] = value
    return value
