"""Writes one module that makes live objects again, and tries it against them.

Every variable that the code uses, a closure's too, becomes a global of its own. Where two have one
name, the later is `name__2`.
"""

import ast
import builtins
import collections
import enum
import inspect
import itertools
import keyword
import re
import sys
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from levelfleet.code import values
from levelfleet.code.excerpts import Use, excerpt, uses
from levelfleet.code.names import CodeError
from levelfleet.code.scopes import Scope, assigned_in, defaults_of, target_of
from levelfleet.code.sources import (
    LAZY,
    Sources,
    functions_in,
    is_plain,
    no_source,
    unwrapped,
)
from levelfleet.code.values import MISSING, importable, lookup, public_name, same

MODULE = "submitted"
HEADER = '"""Written by Levelfleet from the objects that were submitted, as they were then."""'
MARKER = re.compile(r"# From (.+), lines (\d+)-(\d+)")


@dataclass(eq=False)
class _Statement:
    name: str = ""
    text: str = ""
    needs: list["_Statement"] = field(default_factory=list)
    """Those that must run before it."""
    calls: list["_Statement"] = field(default_factory=list)
    """Those that must have run before it is used."""


class Writer:
    def __init__(self, sources: Sources, shared: dict[int, Any]) -> None:
        self.modules: set[str] = set()
        self._shared, self._known = shared, len(shared)
        self._sources = sources
        self._statements: dict[Hashable, _Statement] = {}
        self._objects: dict[int, Any] = {}
        self._inlined: dict[int, Any] = {}
        self._definitions: list[Any] = []
        self._imports: set[str] = set()
        self._taken = {*dir(builtins), *keyword.kwlist, "__file__", "annotations"}
        self._stack = [_Statement()]
        self._trail: list[str] = []
        self._lazy = False

    def is_stale(self) -> bool:
        """Whether it has added to `shared` a value that is held in several places.

        Such a value needs a name, which the next writer will give it.
        """
        return len(self._shared) > self._known

    def name(self, value: Any, hint: str) -> str:
        """Of a global that holds it."""
        if self._is_definition(value) and not self._member(value):
            return self._definition(value).name
        return self._assignment(("name", id(value)), hint, value).name

    def expression(self, about: str, value: Any) -> str:
        """For lines that follow the module's own."""
        with self._about(about):
            return self.write(value)

    def write(self, value: Any) -> str:
        """An expression for it. What that needs is added to the module."""
        if text := values.literal(value):
            return text
        if isinstance(value, ModuleType):
            return self._import(value.__name__)
        if found := public_name(value):
            return found[1] if found[0] == "builtins" else f"{self._import(found[0])}.{found[1]}"
        if self._is_definition(value):
            return self._member(value) or self._need(self._definition(value)).name
        alone = values.attributes(value) is not None or values.state(value)
        if alone or id(value) in self._shared or id(value) in self._objects:
            return self._need(self._whole(value, f"the_{type(value).__name__.lower()}")).name
        return "None" if self._seen_before(value) else self._expression(value)

    def _seen_before(self, value: Any) -> bool:
        """Notes a value that can change, which must stay one value wherever it is held."""
        if id(value) in self._inlined:
            self._shared[id(value)] = value
            return True
        if type(value).__hash__ is None or values.is_a(value, "torch.Tensor"):
            self._inlined[id(value)] = value
        return False

    @contextmanager
    def _about(self, name: str) -> Iterator[None]:
        """Says in an error how the value at fault was reached."""
        self._trail.append(name)
        try:
            yield
        except CodeError as error:
            if str(error).startswith("cannot submit "):
                raise
            trail = [name for name, _ in itertools.groupby(filter(None, self._trail))]
            raise CodeError(f"cannot submit {', which uses '.join(trail)}: {error}") from None
        finally:
            self._trail.pop()

    def _add(
        self, key: Hashable, about: str, make: Callable[[], str], name: str = ""
    ) -> _Statement:
        """The statement for that key. A `name` is made unique, and `make` may ask for it."""
        if key not in self._statements:
            self._statements[key] = statement = _Statement(name and self._unique(name))
            self._stack.append(statement)
            try:
                with self._about(about):
                    statement.text = make()
            except CodeError:
                del self._statements[key]
                raise
            finally:
                self._stack.pop()
        return self._statements[key]

    def text(self) -> str:
        done: dict[_Statement, None] = {}

        def place(statement: _Statement, path: tuple[_Statement, ...]) -> None:
            if statement in done:
                return
            if statement in path:
                raise CodeError(f"cannot submit {statement.name}: its value holds itself")
            for each in statement.needs:
                place(each, (*path, statement))
            for inner in ((*path, statement), path):  # before it where they can be, or just after
                for each in statement.calls:
                    if not _waits([each], inner, set(done)):
                        place(each, inner)
                if inner is not path:
                    done[statement] = None

        for statement in self._statements.values():
            place(statement, ())
        texts = [f"\n\n{s.text}\n\n" if MARKER.match(s.text) else s.text for s in done if s.text]
        for n in range(1, len(texts)):
            texts[n] = texts[n].lstrip("\n") if texts[n - 1].endswith("\n") else texts[n]
        imports = sorted(self._imports, key=lambda line: (line.startswith("from"), line))
        head = [HEADER, "from __future__ import annotations" * self._lazy, "\n".join(imports)]
        return "\n\n".join(filter(None, [*head, "\n".join(texts).strip("\n")])) + "\n"

    def reconcile(self) -> None:
        """Runs the module, and adds whatever its classes and functions lack of the live ones."""
        count = None
        while count != (count := len(self._statements)) and not self.is_stale():
            with _tried(self.text()) as made:
                twins = {key: made[self._statements[key].name] for key in self._objects}
                for old in list(self._definitions):
                    self._reconcile(old, twins[id(old)], twins)

    def _reconcile(self, old: Any, new: Any, twins: dict[int, Any]) -> None:
        statement = self._statements[id(old)]
        differs = CodeError(
            f"cannot submit {statement.name}: running its definition again gives something else, "
            "as it was wrapped afterwards or what it was made from has changed; define it again, "
            "with any decorators above it"
        )
        if isinstance(old, type):
            fits = same([type(old), *old.__bases__], [type(new), *new.__bases__], twins)
        else:
            fits = is_plain(old) or same(old, new, {k: v for k, v in twins.items() if v is not new})
        if not fits:
            raise differs
        before, after = (
            (values.members(each) if isinstance(old, type) or is_plain(old) else {})
            | {"__name__": getattr(each, "__name__", "")}
            for each in (old, new)
        )
        for key in before | after:
            if same(value := before.get(key, MISSING), after.get(key, MISSING), twins):
                continue
            if isinstance(value, type) and value.__qualname__ == f"{old.__qualname__}.{key}":
                # It was written in this class's body, and gets a name and a turn of its own.
                statement.calls.append(self._assignment(id(value), key, value))
                self._objects[id(value)] = value
                self._definitions.append(value)
                continue
            generated = any(f.__code__.co_filename == "<string>" for f in functions_in(value))
            if generated or ("set", id(old), key) in self._statements:
                raise differs
            statement.calls.append(self._set(old, key, value))

    def _set(self, owner: Any, key: str, value: Any) -> _Statement:
        def make() -> str:
            name = self._need(self._statements[id(owner)]).name
            if value is MISSING:
                return f"del {name}.{key}"
            usual = isinstance(owner, type) or not inspect.isfunction(type(owner).__setattr__)
            plain = key.isidentifier() and not keyword.iskeyword(key)
            if usual and plain and not isinstance(getattr(type(owner), key, None), property):
                return f"{name}.{key} = {self.write(value)}"
            if key in getattr(owner, "__dict__", ()):
                return f"vars({name})[{key!r}] = {self.write(value)}"
            return f"object.__setattr__({name}, {key!r}, {self.write(value)})"

        about = f"{self._statements[id(owner)].name}.{key}"
        return self._add(("set", id(owner), key), about, make)

    def _need(self, statement: _Statement) -> _Statement:
        self._stack[-1].needs.append(statement)
        return statement

    def _unique(self, name: str) -> str:
        stem = re.sub(r"^_+(?=_)|\W", "", name)
        others = (f"{stem}__{n}" for n in itertools.count(2))
        name = next(n for n in itertools.chain([name], others) if n not in self._taken)
        self._taken.add(name)
        return name

    def _import(self, module: str, attribute: str = "", alias: str = "") -> str:
        top = module.partition(".")[0]
        if top == "__main__":
            raise CodeError("the script cannot be imported; use its variables by their own names")
        self.modules.add(top)
        if not attribute and alias in ("", top):
            key: Hashable = ("import", top)
            if self._add(key, "", str, top).name == top:
                self._imports.add(f"import {module}")
                return top if alias else module
        key = "import", module, attribute, alias
        name = self._add(key, "", str, alias or module.replace(".", "_")).name
        line = f"from {module} import {attribute}" if attribute else f"import {module}"
        self._imports.add(line if name == attribute else f"{line} as {name}")
        return name

    def _expression(self, value: Any) -> str:
        if (text := values.expression(value, self.write)) is None:
            raise values.refusal(value)
        return text

    def _named(self, value: Any, hint: str) -> _Statement:
        """Its attributes are left out, so that a secret among options that are not used is too."""

        def make() -> str:
            name, self._objects[id(value)] = self._stack[-1].name, value
            try:
                text = f"{name} = {self._expression(value)}"
            except CodeError:
                del self._objects[id(value)]
                raise
            if state := values.state(value):
                text += "\n" + state[0].format(name, self.write(state[1]))
            return text

        return self._add(id(value), "", make, hint)

    def _whole(self, value: Any, hint: str) -> _Statement:
        statement = self._named(value, hint)
        for key, held in (values.attributes(value) or {}).items():
            statement.calls.append(self._set(value, key, held))
        return statement

    def _is_definition(self, value: Any) -> bool:
        if inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
            return False
        if type(value) is not type(list[int]) and isinstance(value, type):
            return value is not type(None) and not importable(value)
        return callable(value) and not importable(value) and unwrapped(value) is not None

    def _member(self, value: Any) -> str | None:
        """`Class.name`, for one that was written in a class."""
        path, _, name = getattr(value, "__qualname__", "").rpartition(".")
        function = next(functions_in(value), None)
        owner = lookup(sys.modules.get(value.__module__), path)
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):
                held = cell.cell_contents
                owner = held if isinstance(held, type) and held.__qualname__ == path else owner
        if isinstance(owner, type) and getattr(owner, name, None) is value:
            return f"{self.write(owner)}.{name}"
        return None

    def _definition(self, value: Any, hint: str = "") -> _Statement:
        def make() -> str:
            text = self._class(value) if isinstance(value, type) else self._function(value)
            self._objects[id(value)] = value
            self._definitions.append(value)
            return text

        name = getattr(value, "__name__", "function")
        if name == "<lambda>":
            held = (k for k, v in value.__globals__.items() if v is value and k[:1] != "_")
            name = hint or next(held, "anonymous")
        return self._add(id(value), name, make, re.sub(r"\W", "_", name))

    def _function(self, value: Any) -> str:
        function = value if is_plain(value) else unwrapped(value)
        if "__class__" in function.__code__.co_freevars:
            raise CodeError("it is a method that uses super(); pass its class")
        source, node = self._sources.function(function)
        scope = Scope(source, node, function.__globals__, [function])
        # What the user's own decorators made is written like any other closure.
        dropped = getattr(node, "decorator_list", [])
        if function is not value:
            dropped = list(itertools.takewhile(scope.is_own, dropped))
        changes = dict.fromkeys(dropped, "") | self._settled(scope, defaults_of(node, function))
        return self._excerpt(scope, changes)

    def _class(self, cls: Any) -> str:
        if not (found := self._sources.cls(cls)):
            if issubclass(cls, enum.Enum):
                members = {key: each.value for key, each in cls.__members__.items()}
                made = f"{self.write(cls.__base__)}({cls.__name__!r}, {self.write(members)})"
            elif cls.__base__ is tuple and hasattr(cls, "_fields"):
                made = f"{self.write(collections.namedtuple)}({cls.__name__!r}, {cls._fields}, "
                made += f"defaults={self.write(cls.__new__.__defaults__)})"
            else:
                raise no_source(cls)
            return f"{self._stack[-1].name} = {made}"
        source, node, methods = found
        home = methods[0].__globals__ if methods else vars(sys.modules[cls.__module__])
        scope = Scope(source, node, home, methods)
        live = dict(zip(node.bases, vars(cls).get("__orig_bases__", cls.__bases__), strict=False))
        for method in methods:
            if source.parents[written := self._sources.function(method)[1]] is node:
                live |= defaults_of(written, method)
        live |= assigned_in(node, cls)
        # What the user's own decorators did, to the class or to a registry, is written as it is.
        dropped = dict.fromkeys(filter(scope.is_own, node.decorator_list), "")
        self._lazy |= any(
            isinstance(vars(cls).get("__annotations__", {}).get(target_of(each)), str)
            for each in node.body
            if isinstance(each, ast.AnnAssign) and not isinstance(each.annotation, ast.Constant)
        )
        return self._excerpt(scope, dropped | self._settled(scope, live))

    def _settled(self, scope: Scope, live: dict[Any, Any]) -> dict[Any, str]:
        """Text for expressions that ran with the definition, and might give another value now."""
        changes = {}
        for node, value in live.items():
            try:
                keep = same(ast.literal_eval(node), value, {})
            except (ValueError, TypeError):
                keep = isinstance(node, ast.Lambda)
                if re.fullmatch(r"[\w.]+", text := ast.unparse(node)) and importable(value):
                    start, path = scope.find(next(uses(node)))[1], text.partition(".")[2]
                    if isinstance(start, ModuleType) or not path:
                        keep = value is (lookup(start, path) if path else start)
            inside = any(f in scope.functions for f in functions_in(value))
            if keep and id(value) not in self._shared:
                self._seen_before(value)
            elif not inside:
                needs, inlined = self._stack[-1].needs, dict(self._inlined)
                count = len(needs)
                with suppress(CodeError):
                    text = self.write(value)
                    # A table of subclasses, say, cannot be there before the class is.
                    assigned = isinstance(scope.source.parents[node], ast.Assign | ast.AnnAssign)
                    if not (assigned and _waits(needs[count:], self._stack, set())):
                        changes[node] = text
                        continue
                # The expression stays, and `reconcile` checks what it gives.
                needs[count:], self._inlined = [], inlined
        return changes

    def _excerpt(self, scope: Scope, changes: dict[Any, str]) -> str:
        source, node, statement = scope.source, scope.node, self._stack[-1]
        lazy = any(function.__code__.co_flags & LAZY for function in scope.functions)
        self._lazy |= lazy
        names = {}
        for use in uses(node, changes):
            key, value = scope.find(use)
            if use.name == "__class__" or value is vars(builtins).get(use.name, node):
                if use.name == "globals":
                    raise CodeError("globals() would hold only what it names; use a dict of yours")
                continue
            if use.in_annotation and value is MISSING:
                self._lazy = True
                continue
            if key is None:
                raise CodeError(
                    f"its definition used `{use.name}`, of a function that has returned; "
                    f"define `{use.name}` at the top level"
                )
            path = itertools.takewhile(
                lambda n: isinstance(n, ast.Attribute), source.around(use.node)
            )
            names[use], needed = self._variable(key, use, value, [each.attr for each in path])
            later = use.in_call or (use.in_annotation and self._lazy)
            (statement.calls if later else statement.needs).extend(needed)
        for each in ast.walk(node):
            if isinstance(each, ast.Import):
                self.modules.update(alias.name.partition(".")[0] for alias in each.names)
            elif isinstance(each, ast.ImportFrom):
                if each.level or each.module == "__main__":
                    raise CodeError(f"move `{ast.unparse(each)}` to the top of its file")
                self.modules.add(str(each.module).partition(".")[0])
        text = excerpt(source, node, statement.name, changes, names)
        own = getattr(node, "name", statement.name)
        # Not a cell's number, which changes with every run, and would change the hash.
        where = f"cell of {own}" if source.is_cell else Path(source.filename).name
        first = node.end_lineno - text.count("\n")
        return f"# From {where}, lines {first}-{node.end_lineno}\n{text}"

    def _variable(
        self, key: Hashable, use: Use, value: Any, path: list[str]
    ) -> tuple[str, list[_Statement]]:
        """Its name here, and the statements that give it as much of its value as `path` reaches."""
        name = use.name
        if isinstance(value, ModuleType):
            module = value
            for part in path:
                if getattr(inner := vars(module).get(part), "__name__", "") != (
                    f"{module.__name__}.{part}"
                ) or not isinstance(inner, ModuleType):
                    break
                self._import((module := inner).__name__)
            return self._import(value.__name__, alias=name), []
        if (found := public_name(value)) and found[1] == name:
            return self._import(*found, alias=name), []
        with self._about(name):
            if self._is_definition(value):
                if getattr(value, "__name__", name) == name and not self._member(value):
                    return (statement := self._definition(value)).name, [statement]
                if (
                    getattr(value, "__name__", "") == "<lambda>"
                    and id(value) not in self._statements
                ):
                    self._statements.setdefault(key, self._definition(value, name))
            elif (held := values.attributes(value)) is not None:
                if id(value) not in self._statements:
                    self._statements.setdefault(key, self._named(value, name))
                if path and path[0] in held:
                    attribute = self._set(value, path[0], held[path[0]])
                    variable = self._assignment(key, name, value, self._statements[id(value)])
                    return variable.name, [variable, attribute]
                self._whole(value, name)
            return (variable := self._assignment(key, name, value)).name, [variable]

    def _assignment(
        self, key: Hashable, name: str, value: Any, alias: _Statement | None = None
    ) -> _Statement:
        def make() -> str:
            if value is MISSING:  # as in the script, until the code assigns it
                return ""
            own = self._stack[-1].name
            return f"{own} = {self._need(alias).name if alias else self.write(value)}"

        return self._add(key, name, make, name)


def _waits(
    statements: list[_Statement], open_: Container[_Statement], seen: set[_Statement]
) -> bool:
    """Whether any of them needs one that is still open."""
    for each in statements:
        if each not in seen:
            seen.add(each)
            if each in open_ or _waits(each.needs, open_, seen):
                return True
    return False


@contextmanager
def _tried(text: str) -> Iterator[dict[str, Any]]:
    module = sys.modules[f"_{MODULE}"] = ModuleType(f"_{MODULE}")  # dataclasses look for it
    try:
        try:
            exec(compile(text, f"<{MODULE}>", "exec", dont_inherit=True), vars(module))
        except Exception as error:
            raise CodeError(
                f"cannot submit the script's code, which fails when it is defined again "
                f"({type(error).__name__}: {error}); move it to a file, and name that under `code`"
            ) from error
        yield vars(module)
    finally:
        del sys.modules[module.__name__]
