"""The live values behind the names and expressions of one definition."""

import ast
import builtins
import inspect
from collections.abc import Hashable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from levelfleet.code.excerpts import FUNCTIONS, Use, bound, locals_of, uses
from levelfleet.code.sources import Source, cells_of
from levelfleet.code.values import MISSING, importable


@dataclass
class Scope:
    """What the names in a definition stand for."""

    source: Source
    node: Any
    globals: dict[str, Any]
    functions: list[FunctionType]

    def find(self, use: Use) -> tuple[Hashable, Any]:
        """A key for the variable, or None if it is gone; and its value."""
        name = use.name
        around = [n for n in self.source.around(self.node) if isinstance(n, FUNCTIONS)]
        owner = next((each for each in around if name in locals_of(each)), None)
        if use.is_global or not owner:
            value = self.globals.get(name, vars(builtins).get(name, MISSING))
            return (id(self.globals), name), value
        for function in self.functions:
            if name in (free := function.__code__.co_freevars):
                cell = (function.__closure__ or ())[free.index(name)]
                return ("cell", id(cell)), cells_of(function).get(name, MISSING)
        frame: Any = inspect.currentframe()
        while frame := frame.f_back:
            runs = owner.lineno <= (frame.f_lineno or 0) <= (owner.end_lineno or 0)
            if runs and frame.f_code.co_filename == self.source.filename and name in frame.f_locals:
                return (id(frame), name), frame.f_locals[name]
        for each in ast.walk(owner):
            if isinstance(each, ast.Import | ast.ImportFrom) and name in bound([each]):
                imported: dict[str, Any] = {"__package__": self.globals.get("__package__")}
                exec(ast.unparse(each), imported)
                return (id(owner), name), imported[name]
        return None, MISSING

    def is_own(self, decorator: Any) -> bool:
        value = self.find(next(uses(decorator)))[1]
        return not (value is MISSING or isinstance(value, ModuleType) or importable(value))


def defaults_of(node: Any, function: FunctionType) -> dict[Any, Any]:
    live = dict(zip(node.args.defaults[::-1], (function.__defaults__ or ())[::-1], strict=False))
    for argument, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
        if default and argument.arg in (given := function.__kwdefaults__ or {}):
            live[default] = given[argument.arg]
    return live


def target_of(node: Any) -> str:
    targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", node)]
    return getattr(targets[0], "id", "") if len(targets) == 1 else ""


def assigned_in(node: ast.ClassDef, cls: Any) -> dict[Any, Any]:
    """What the assignments in a class's body came to."""
    held = {**vars(cls), **vars(cls).get("_field_defaults", {})}
    held |= {key: each.value for key, each in getattr(cls, "__members__", {}).items()}
    fields = vars(cls).get("__dataclass_fields__", {})
    held |= {key: each.default for key, each in fields.items()}
    last = {target_of(n): n.value for n in node.body if isinstance(n, ast.Assign | ast.AnnAssign)}
    special = {*fields, *getattr(cls, "__members__", ())}  # field() and auto() are not values
    return {
        value: held[key]
        for key, value in last.items()
        if value and key in held and not (key in special and isinstance(value, ast.Call))
    }
