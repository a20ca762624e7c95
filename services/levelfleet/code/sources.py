"""Finds the text that a live function or class was made from, in a file or a notebook's cells."""

import __future__

import ast
import inspect
import linecache
import os
import re
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from levelfleet.code.names import CodeError

LAZY = __future__.annotations.compiler_flag
_CELL = re.compile(r"<ipython-input-|<timed |.*[/\\](ipykernel|xpython)_\d+[/\\]")
_NO_SOURCE = (
    "Python keeps no source for code that is given to `python -c`, `exec` or the plain prompt; "
    "define it in a file, in IPython or in a notebook"
)


class Source:
    """A file or a cell."""

    def __init__(self, filename: str, text: str) -> None:
        self.filename, self.text = filename, text
        self.is_cell = bool(_CELL.match(filename))
        self.tree = ast.Module([], [])
        with suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.tree = ast.parse(text)

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def around(self, node: ast.AST) -> Iterator[Any]:
        while node in self.parents:
            yield (node := self.parents[node])

    def nodes_of(self, code: CodeType) -> list[Any]:
        """The definitions that compile to it, nearest first."""
        nodes = [node for node in ast.walk(self.tree) if _name_of(node) == code.co_name]
        nodes.sort(key=lambda node: abs(first_line(node) - code.co_firstlineno))
        if any("@pytest_ar" in each.co_names for each in _within(code)):  # it rewrote an assert
            return [node for node in nodes if first_line(node) == code.co_firstlineno]
        return next(([node] for node in nodes if self._compiles_to(node, code)), [])

    def _compiles_to(self, node: Any, code: CodeType) -> bool:
        wanted, away = _meaning(code), len(self.text)
        _move_lambda(node, away)  # to tell it from others on its line
        flags = code.co_flags & LAZY | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        # IPython compiles each statement alone, which gives other bytecode.
        units = self.tree, ast.Module([[node, *self.around(node)][-2]], [])
        try:
            for unit in units:
                with suppress(SyntaxError), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    made = _within(compile(unit, self.filename, "exec", flags, dont_inherit=True))
                    line = first_line(node)
                    there = [each for each in made if each.co_firstlineno == line]
                    own = there[:1] if isinstance(node, ast.Lambda) else there  # not those in it
                    if wanted in map(_meaning, own):
                        return True
            return False
        finally:
            _move_lambda(node, -away)


class Sources:
    def __init__(self) -> None:
        self._parsed = cache(Source)

    def file(self, filename: str) -> Source:
        return self._parsed(filename, "".join(linecache.getlines(filename)))

    def cells(self) -> Iterator[Source]:
        """Newest first, with the bodies of magics such as `%%time`."""
        for filename in reversed([name for name in linecache.cache if _CELL.match(name)]):
            yield (cell := self.file(filename))
            if cell.text.startswith("get_ipython().run_cell_magic("):
                *_, body = (n for n in ast.walk(cell.tree) if isinstance(n, ast.Constant))
                yield self._parsed(filename, f"\n{body.value!s}")

    def own(self, word: str) -> Iterator[Source]:
        """All of the user's running program that holds that word."""
        files = {file_of(module) for module in list(sys.modules.values())}
        yield from (cell for cell in self.cells() if word in cell.text)
        for file in filter(is_own, files):
            if file.endswith(".py") and word in "".join(linecache.getlines(file)):
                yield self.file(file)

    def function(self, function: FunctionType) -> tuple[Source, Any]:
        code = function.__code__
        own = self.file(code.co_filename)
        for source in self.cells() if own.is_cell and not own.text else [own]:
            for node in source.nodes_of(code):
                return source, node
        linecache.checkcache(own.filename)  # it may hold the file as it was before `%run`
        if self.file(own.filename) is not own:
            return self.function(function)
        if own.is_cell or not own.text:
            raise CodeError(f"the source of {function.__qualname__} is not found. {_NO_SOURCE}")
        raise CodeError(
            f"{Path(own.filename).name} has been edited since {function.__qualname__} was defined, "
            "and no longer holds the code that is running; run it again"
        )

    def cls(self, cls: type) -> tuple[Source, ast.ClassDef, list[FunctionType]] | None:
        """With the functions that were written in its body."""
        name, found = cls.__qualname__.rpartition(".")[2], []
        for function in functions_in(cls):
            file = function.__code__.co_filename
            generated = file == "<string>" and function.__name__.startswith("__")
            written = not generated and (is_own(file) or file == _file_of_class(cls))
            if written and function.__qualname__.startswith(f"{cls.__qualname__}."):
                source, node = self.function(function)
                owners = (n for n in source.around(node) if isinstance(n, ast.ClassDef))
                found += [(source, owner, function) for owner in owners if owner.name == name][:1]
        if len({owner for _, owner, _ in found}) > 1:
            raise CodeError(f"{name} mixes methods of several definitions; define it again")
        if found:
            return *found[0][:2], [function for _, _, function in found]
        path = cls.__qualname__.replace(".<locals>", "").split(".")[::-1]
        candidates = [
            (source, node)
            for source in (self.file(_file_of_class(cls)), *self.cells())
            for node in reversed(list(ast.walk(source.tree)))
            if isinstance(node, ast.ClassDef) and node.name == name
            if path == list(filter(None, map(_name_of, (node, *source.around(node)))))
            # With no method to tell it by, its fields must.
            if list(vars(cls).get("__annotations__", ()))
            == [ast.unparse(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
        ]
        best = min(candidates, key=lambda each: _misfits(cls, each[1]), default=None)
        return best and (*best, [])


def no_source(cls: type) -> CodeError:
    return CodeError(f"no `class` statement is found for {cls.__name__}. {_NO_SOURCE}")


def functions_in(value: Any, seen: set[int] | None = None) -> Iterator[FunctionType]:
    """Those that a class or a decorator's result holds, outermost first."""
    seen = set() if seen is None else seen
    if id(value) in seen or not (callable(value) or hasattr(type(value), "__get__")):
        return
    inner = [getattr(value, key, None) for key in ("__func__", "fget", "fset", "fdel", "func")]
    if isinstance(value, type):
        own = f"{value.__qualname__}."
        members = vars(value).values()
        inner = [m for m in members if not isinstance(m, type) or m.__qualname__.startswith(own)]
    elif isinstance(value, FunctionType):
        yield value
        inner += [held for held in cells_of(value).values() if not isinstance(held, type)]
    seen.add(id(value))
    for each in (*inner, getattr(value, "__wrapped__", None)):
        yield from functions_in(each, seen)


def is_plain(value: Any) -> bool:
    """Whether it is a function that is its own source, and no library's wrapper of another."""
    return isinstance(value, FunctionType) and (
        is_own(value.__code__.co_filename) or not hasattr(value, "__wrapped__")
    )


def unwrapped(value: Any) -> Any:
    if is_plain(value):
        return value
    inner = inspect.unwrap(value) if "__wrapped__" in getattr(value, "__dict__", ()) else None
    return inner if isinstance(inner, FunctionType) else None


def cells_of(function: FunctionType) -> dict[str, Any]:
    held = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            held[name] = cell.cell_contents
    return held


def file_of(module: object) -> str:
    """It wakes no lazy module."""
    with suppress(AttributeError):
        return str(object.__getattribute__(module, "__dict__").get("__file__") or "")
    return ""


def is_own(filename: str) -> bool:
    """Whether it is the user's, and no part of Python, of an installed library or of Levelfleet."""
    return bool(filename) and not filename.startswith(_installed())


def first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


@cache
def _installed() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders.append(str(Path(__file__).parents[1]))
    return "<frozen ", *(f"{folder}{os.sep}" for folder in folders)


def _file_of_class(cls: type) -> str:
    return file_of(sys.modules.get(cls.__module__))


def _misfits(cls: type, node: ast.ClassDef) -> int:
    count = abs(len(node.bases) - len([base for base in cls.__bases__ if base is not object]))
    for each in node.body:
        if isinstance(each, ast.Assign | ast.AnnAssign) and each.value:
            name = ast.unparse(each.targets[0] if isinstance(each, ast.Assign) else each.target)
            live = getattr(cls, "_field_defaults", vars(cls)).get(name, each)
            count += ast.unparse(each.value) != repr(getattr(live, "_value_", live))
        elif isinstance(each, ast.FunctionDef):
            count += 100
    return count


def _name_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return node.name
    return "<lambda>" if isinstance(node, ast.Lambda) else None


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _within(each)


def _move_lambda(node: Any, lines: int) -> None:
    """With its body, as Python 3.12's bytecode depends on whether the two share a line."""
    if isinstance(node, ast.Lambda) and node.end_lineno:
        node.lineno, node.end_lineno = node.lineno + lines, node.end_lineno + lines
        ast.increment_lineno(node.body, lines)


def _meaning(code: Any) -> Any:
    """All of a code object but where it stands."""
    if not isinstance(code, CodeType):
        return code if isinstance(code, frozenset) else repr(code)
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & 0xAC
    return code.co_code, names, counts, [_meaning(each) for each in code.co_consts]
