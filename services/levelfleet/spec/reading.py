"""Turns a file, text or Python object into plain, bounded data.

YAML scalars stay text here, and each field reads its own. That keeps YAML 1.1's guesses away:
`5e-4` is not a string, `010` is not octal, and a job named `no` is not false.
"""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Number
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from levelfleet.code.names import is_code_name, with_colon
from levelfleet.core.errors import SpecError
from levelfleet.core.levels import LevelSet
from levelfleet.spec.values import as_list, blame, flag

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 16
MAX_VALUES = 110_000
# Above MAX_BYTES, because a resolved spec may spell out levels that came as Python numbers.
MAX_CHARACTERS = 4 * MAX_BYTES

SHORT_FORMS = {"algorithm": "name", "network": "name", "sampler": "name", "env": "id"}
_TAKES_CODE = re.compile(r"\b(env|id|network|algorithm|wrappers|losses|bonuses)(\.name)?$")
_LISTS_OF_CODE = ("losses", "bonuses")
_NULLS = ("", "~", "null", "Null", "NULL")
# What web pages and word processors put for a space. YAML takes each for a letter.
_FALSE_SPACE = "[\u00a0\u2000-\u200b\u202f\u3000]"
_BaseLoader: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_PLAIN_TAG = r"tag:yaml.org,2002:(str|int|float|bool|seq|map)"
_COMMENT = "holds a comment, and JSON has none; remove it, or begin it with # as in YAML"
_LIKELY_CAUSES = {
    r"^ *(```|~~~)": "is a Markdown fence; keep only what is between the fences",
    r"^ *\t": "has a tab; indent with spaces, not tabs",
    r"(^|[\s,])(//|/\*)": _COMMENT,
}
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
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise SpecError(
            f"the spec is not valid {error.encoding} at byte {error.start}; save it as UTF-8"
        ) from None
    return read_text(text)


def read_text(text: str, field: str = "") -> Any:
    """A whole spec, or the value of one dotted field."""
    try:
        parsed = json.loads(
            text, object_pairs_hook=_Pairs, parse_int=_Unquoted, parse_float=_Unquoted
        )
    except RecursionError:
        raise SpecError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        if text.startswith(("//", "/*"), error.pos):  # YAML would make it part of a value
            raise SpecError(f"line {error.lineno} {_COMMENT}") from None
        parsed = _parse_yaml(text)
    return plain(parsed, field)


def plain(value: Any, field: str = "", name_of: Callable[[Any], str] | None = None) -> Any:
    """A copy made of dicts, lists and scalars, with lower-case keys, within the limits.

    `name_of` gives the `module:name` that stands for a class or a function.
    """
    remaining, characters = MAX_VALUES, MAX_CHARACTERS

    def text(value: str, path: tuple[str, ...]) -> str:
        nonlocal characters
        characters -= len(value)
        if characters < 0:
            raise SpecError(_TOO_LONG)
        if re.search("[\ud800-\udfff]", value):
            raise SpecError(f"{_field(path)}: holds characters that are not text")
        return value

    def named(value: Any, path: tuple[str, ...]) -> Any:
        if not (name_of and callable(value)):
            return value
        if not _TAKES_CODE.search(".".join(path)):
            advice = "give it to its class or function with functools.partial"
            raise SpecError(f"{_field(path)}: an option cannot be a class or a function; {advice}")
        with blame(_field(path)):
            return name_of(value)

    def copy(value: Any, path: tuple[str, ...], depth: int, is_theirs: bool = False) -> Any:
        nonlocal remaining
        remaining -= 1
        if remaining < 0:
            raise SpecError(_TOO_MANY)
        if depth > MAX_DEPTH:
            raise SpecError(_TOO_DEEP)
        value = named(value, path)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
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
            items = value.items() if isinstance(value, Mapping) else value
            pairs = [(named(k, path), named(v, (*path, k)) if k == "name" else v) for k, v in items]
            is_theirs = is_theirs or any(k == "name" and _is_call(path, v) for k, v in pairs)
            for written, item in pairs:
                if not isinstance(written, str):
                    raise SpecError(f"{_field(path)}: keys must be names")
                key = text(written, path).strip()
                key = key if is_theirs else _folded(key, ".".join(path))
                if key in own:
                    raise SpecError(f"{_field((*path, key))}: duplicate key; keep one of them")
                item = copy(item, (*path, key), depth + 1, is_theirs)
                if key == "<<" and isinstance(item, dict):
                    merged.update(item)
                else:
                    own[key] = item
            return merged | own
        if isinstance(value, Iterable) and not isinstance(value, bytes):
            return [copy(item, path, depth + 1, is_theirs) for item in value]
        raise SpecError(f"{_field(path)}: cannot hold a {type(value).__name__}")

    return copy(value, (field,) if field else (), 0)


def _is_call(path: tuple[str, ...], name: Any) -> bool:
    """Whether a section with this `name` holds keyword arguments. A job's name is only a label."""
    return is_code_name(name) and path[-1:] in (("network",), ("algorithm",), ("wrappers",))


def _folded(key: str, parent: str = "") -> str:
    """A dotted key in lower case, but for users' own names: `module:name`, and what lies under
    that or under `options`."""
    if "options" in parent.split(".") or is_code_name(parent) or is_code_name(key):
        return key
    if parent.endswith((*_LISTS_OF_CODE, "wrappers")) and with_colon(key):
        return key  # a slip, whose hint needs its case
    # What follows `network.` or `algorithm.` may be theirs too, which `apply_overrides` knows.
    after = r"(?i)(?<=\boptions)\.|(?:(?<=^network)|(?<=^algorithm))\.(?=\w+$)"
    ours, *theirs = re.split(after, key, maxsplit=1)
    return ".".join([ours.lower(), *theirs])


def typed(value: Any, takes_text: bool = False) -> Any:
    """For values that no field reads: unquoted numbers and flags become what they spell.

    Where text is expected, only plain numbers, true and false do. `off` may be a name there.
    """
    if isinstance(value, dict):
        return {key: typed(item, takes_text) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item, takes_text) for item in value]
    if not isinstance(value, _Unquoted):
        return value
    if re.fullmatch(r"[-+]?(\d{1,30}\.?\d*|\.\d+)([eE][-+]?\d+)?", value, re.ASCII):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    if takes_text and value.lower() not in ("true", "false"):
        return str(value)
    if re.fullmatch(r"[-+]?\d{1,3}(_\d{3}){1,9}", value, re.ASCII):
        return int(value)
    if (is_on := flag(value)) is not None:
        return is_on
    return None if value == "None" else str(value)


def _field(path: tuple[str, ...]) -> str:
    return ".".join(key[:60] for key in path) or "the spec"


def read_overrides(overrides: Iterable[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Dotted fields and their values, given as `a.b=value` texts or as a mapping."""
    if isinstance(overrides, Mapping):
        return plain(overrides)
    return dict(map(_pair, [overrides] if isinstance(overrides, str) else overrides))


def apply_overrides(data: dict[str, Any], overrides: Iterable[str] | Mapping[str, Any]) -> None:
    for path, value in read_overrides(overrides).items():
        *parents, last = _keys(path)
        if len(parents) > MAX_DEPTH:
            raise SpecError(_TOO_DEEP)
        section = data
        for key in parents:
            section = _opened(section, key, path)
        if isinstance(section, _Wrappers):
            raise SpecError(f"{path}: set one of a wrapper's options, or the whole list")
        is_ours = parents in (["network"], ["algorithm"]) and not is_code_name(section.get("name"))
        section[last.lower() if is_ours else last] = value


class _Wrappers(dict[str, Any]):
    """The options of each wrapper in a list, by its name."""


def _opened(section: dict[str, Any], key: str, path: str) -> dict[str, Any]:
    """The mapping under a key, in place of any short form such as `algorithm: ppo`."""
    child = section.get(key)
    if key == "wrappers":
        section[key] = [{e: {}} if isinstance(e, str) else e for e in as_list(child or [])]
        found = _Wrappers()
        for each in (each for each in section[key] if isinstance(each, dict) and each):
            name = str(each.get("name") or next(iter(each)))
            found[name] = each if "name" in each else _opened(each, name, path)
        return found
    if isinstance(child, dict):
        return child
    if isinstance(section, _Wrappers):
        raise SpecError(f"{path}: there is no wrapper {key[:60]!r} in the list")
    opened: dict[str, Any] = {}
    if key in _LISTS_OF_CODE:
        for each in as_list(child or []):
            opened |= each if isinstance(each, dict) else {str(each): {}}
    elif child is not None and key in SHORT_FORMS:
        opened[SHORT_FORMS[key]] = child
    elif child is not None and is_code_name(key) and flag(child) is None:
        opened["weight"] = child
    section[key] = opened
    return opened


def _keys(path: str) -> list[str]:
    """A module's name may have dots of its own."""
    after = "|".join(f"(?<={key}\\.)" for key in (*_LISTS_OF_CODE, "wrappers"))
    return re.findall(rf"(?:{after})[\w.]+:\w+|[^.]+", path) or [path]


def _pair(override: str) -> tuple[str, Any]:
    path, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not re.fullmatch(r"[\w:-]+(\.[\w:-]+)*", path):
        raise SpecError(f"cannot read the override {override[:60]!r}; write it as a.b=value")
    if (path := _folded(path)) == "name":
        return path, text
    if not text.startswith(("[", "{", '"', "'")):  # a # or a colon is then part of the text
        return path, plain(None if text in _NULLS else _Unquoted(text), path)
    try:
        return path, read_text(text, path)
    except SpecError as error:
        raise SpecError(str(error) if str(error).startswith(path) else f"{path}: {error}") from None


class _Composer(Composer):
    """Python's, with limits: libyaml's own would crash on a deep document."""

    depth = count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[attr-defined]
        line, anchored = event.start_mark.line + 1, self.anchors.get(event.anchor)
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # an anchor's name may be used again
            if event.tag and not re.fullmatch(_PLAIN_TAG, event.tag):
                raise SpecError(f"line {line}: the YAML tag {event.tag} is not allowed in a spec")
        elif not (anchored and anchored.end_mark):
            raise SpecError(f"line {line}: the alias *{event.anchor} has no finished anchor")
        if self.depth > MAX_DEPTH or self.count > 2 * MAX_VALUES:
            raise SpecError(_TOO_DEEP if self.depth > MAX_DEPTH else _TOO_MANY)
        self.depth, self.count = self.depth + 1, self.count + 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Loader(_Composer, _BaseLoader):
    """Aliases share their target, so a bomb only unfolds inside `plain`."""

    DEFAULT_SCALAR_TAG = ""  # tells a plain scalar from one tagged !!str

    def __init__(self, text: str) -> None:
        _BaseLoader.__init__(self, text)
        self.anchors = {}

    def construct_mapping(self, node: Any, deep: bool = False) -> _Pairs:
        return _Pairs(self.construct_pairs(node))

    def construct_scalar(self, node: Any) -> str | None:
        if node.style or node.tag.endswith(":str"):
            return node.value
        if found := re.search(f"(?:^-?|:)({_FALSE_SPACE})|({_FALSE_SPACE})#", node.value):
            raise SpecError(f"line {node.start_mark.line + 1} {_false_space(found[1] or found[2])}")
        return None if node.value.strip() in _NULLS else _Unquoted(node.value.strip())


def _parse_yaml(text: str) -> Any:
    try:
        documents = [each for each in yaml.load_all(text, _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"line {line} is not valid YAML or JSON: {error.problem}"
        raise SpecError("\n".join([problem, *_likely_causes(text)])) from None
    except (yaml.YAMLError, UnicodeError):
        raise SpecError("the spec holds characters that are not text; save it as UTF-8") from None
    if len(documents) > 1:
        raise SpecError("the file holds several YAML documents; a spec is one")
    return documents[0] if documents else None


def _likely_causes(text: str) -> Iterator[str]:
    for pattern, cause in (_LIKELY_CAUSES | {_FALSE_SPACE: ""}).items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.end()) + 1
            yield f"line {line} {cause or _false_space(found[0])}"


def _false_space(character: str) -> str:
    name = f"{unicodedata.name(character).lower()} (U+{ord(character):04X})"
    return f"holds an invisible {name}; type a plain space in its place"
