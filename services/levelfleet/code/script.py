"""Gives names to the classes and functions of a script or a notebook, which cannot be imported.

They are written out as the source of one module, with all that they use.
"""

import ast
import functools
import re
import sys
from pathlib import Path
from typing import Any

from levelfleet.code.sources import Sources, file_of, is_own
from levelfleet.code.values import MISSING, importable, lookup
from levelfleet.code.writer import HEADER, MARKER, MODULE, Writer

_SETTINGS = (
    *("entry_point", "vector_entry_point", "kwargs", "max_episode_steps", "reward_threshold"),
    *("nondeterministic", "order_enforce", "autoreset", "disable_env_checker"),
    *("apply_api_compatibility", "additional_wrappers"),
)


class Script:
    """What one submission takes from the running program."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.imports: list[str] = []
        """The modules to import before any work."""
        self.modules: set[str] = set()
        """The top-level names of the other modules that are referred to."""
        self._sources = Sources()
        self._values: list[Any] = []
        self._envs: dict[str, tuple[Any, Any]] = {}
        self._shared: dict[int, Any] = {}

    def name(self, value: Any) -> str:
        """`module:name` for a class, a function, a lambda or a `functools.partial`."""
        if found := importable(value):
            self.modules.add(found[0].partition(".")[0])
            return ":".join(found)
        name = self._write([*self._values, value], self._envs)[-1]
        self._values.append(value)
        return f"{MODULE}:{name}"

    def register(self, gym_id: str) -> bool:
        """If the user's program has registered that env, the module will too."""
        for library in filter(None, map(sys.modules.get, ("gymnasium", "gym"))):
            registry = lookup(library, "envs.registry")
            entries = getattr(registry, "env_specs", registry)
            versions = [e for e in entries.values() if e.id.rpartition("-v")[0] == gym_id]
            entry = entries.get(gym_id) or max(versions, key=lambda e: e.version, default=None)
            if entry and self._is_own(entry):
                self._write(self._values, envs := self._envs | {entry.id: (library, entry)})
                self._envs, self.imports = envs, [MODULE]
                return True
        return False

    def _is_own(self, entry: Any) -> bool:
        """A registry does not say who made an entry, so look for the call that did."""
        maker = entry.entry_point or entry.vector_entry_point
        home = maker if isinstance(maker, str) else getattr(maker, "func", maker).__module__
        top = re.split("[.:]", home)[0]
        if top == "__main__" or is_own(file := file_of(sys.modules.get(top))):
            return True
        for source in self._sources.own("register"):
            for call in (node for node in ast.walk(source.tree) if isinstance(node, ast.Call)):
                ids = [*call.args[:1], *(k.value for k in call.keywords if k.arg in ("id", None))]
                complete = call.args[1:] or call.keywords
                if ids and complete and re.search(r"\bregister$", ast.unparse(call.func)):
                    if re.fullmatch(pattern := _pattern(ids[0]), entry.id) is None:
                        continue
                    if pattern == re.escape(entry.id) or not _lists(file, entry.id):
                        return True
        return False

    def _write(self, values: list[Any], envs: dict[str, tuple[Any, Any]]) -> list[str]:
        writer = None
        while not writer or writer.is_stale():
            writer = Writer(self._sources, self._shared)
            names = [writer.name(value, _hint(value)) for value in values]
            calls = [_registration(writer, *env) for env in envs.values()]
            writer.reconcile()
        ending = "".join(f"\n\n{call}\n" for call in calls)
        self.files = {f"{MODULE}.py": (writer.text() + ending).encode()}
        self.modules |= writer.modules
        return names


def origin(source: str, line: int) -> tuple[str, int] | None:
    """Where the user wrote that line of a generated module, as ("train.py", 34)."""
    above = source.split("\n")[: max(line - 1, 0)] if source.startswith(HEADER) else []
    for distance, text in enumerate(reversed(above)):
        if marker := MARKER.fullmatch(text):
            line = int(marker[2]) + distance
            return (marker[1], line) if line <= int(marker[3]) else None
    return None


def _hint(value: Any) -> str:
    inner = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
    return re.sub(r"\W", "", inner) + "_partial" * isinstance(value, functools.partial)


def _registration(writer: Writer, library: Any, entry: Any) -> str:
    """The lines that register it. They are not run here, where the user's own entry must stay."""

    def point(value: Any) -> Any:
        if isinstance(value, str) and value.startswith("__main__:"):
            value = lookup(sys.modules["__main__"], value.partition(":")[2])
        if isinstance(value, str):
            writer.modules.add(re.split("[.:]", value)[0])
        return value

    def wrapper(each: Any) -> str:
        made = point(each.entry_point)
        made = made if isinstance(made, str) else f"{MODULE}:{writer.name(made, each.name)}"
        return f"{write(type(each))}({each.name!r}, {made!r}, {write(each.kwargs)})"

    def write(value: Any) -> str:
        return writer.expression(f"the env {entry.id}", value)

    module, lines = write(library), []
    for key in _SETTINGS:
        value = getattr(entry, key, MISSING)
        if value is MISSING or value is getattr(type(entry), key, MISSING) or value in ({}, ()):
            continue
        if key == "additional_wrappers":
            lines.append(f"    {key}=({', '.join(map(wrapper, value))},),\n")
        else:
            lines.append(f"    {key}={write(point(value))},\n")
    return (
        f"{module}.envs.registry.pop({entry.id!r}, None)\n"
        f"{module}.register(\n    {entry.id!r},\n{''.join(lines)})"
    )


def _pattern(node: ast.AST) -> str:
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_pattern, node.values))
    return re.escape(str(node.value)) if isinstance(node, ast.Constant) else ".*"


def _lists(package: str, gym_id: str) -> bool:
    """Whether an installed package registers it where packages do."""
    files = (Path(package), Path(package).parent / "envs/__init__.py")
    texts = (file.read_text(errors="replace") for file in files if file.is_file())
    return any(f'"{gym_id}"' in text.replace("'", '"') for text in texts)
