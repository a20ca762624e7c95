"""One definition's text: the names that it takes from outside, and a copy with those changed."""

import ast
import copy
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from levelfleet.code.sources import Source, first_line

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Use(NamedTuple):
    node: Any
    name: str
    in_call: bool = False
    """It is looked up when a function is called, and not when that is defined."""
    in_annotation: bool = False
    is_global: bool = False


def uses(node: Any, skipped: Container[ast.AST] = ()) -> Iterator[Use]:
    def of(nodes: Iterable[Any]) -> list[Use]:
        return [use for each in nodes if each for use in uses(each, skipped)]

    if node in skipped:
        return
    if isinstance(node, ast.Name):
        yield Use(node, node.id)
    elif isinstance(node, ast.Global | ast.Nonlocal):
        yield from (Use(node, name, is_global=isinstance(node, ast.Global)) for name in node.names)
    elif isinstance(node, ast.arg | ast.AnnAssign):
        yield from (use._replace(in_annotation=True) for use in of([node.annotation]))
        yield from of([node.target, node.value] if isinstance(node, ast.AnnAssign) else [])
    elif isinstance(node, _COMPREHENSIONS):
        outer = of([node.generators[0].iter])
        local = {use.name for use in of(each.target for each in node.generators)}
        yield from (u for u in of(ast.iter_child_nodes(node)) if u.name not in local or u in outer)
    elif isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        generic = {each.name for each in getattr(node, "type_params", ())}
        found = of(getattr(node, "decorator_list", ()))
        if isinstance(node, ast.ClassDef):
            found += of([*node.bases, *node.keywords])
            earlier: set[str] = set()
            for each in node.body:
                simple = not hasattr(each, "body") or hasattr(each, "name")
                known = earlier if simple else earlier | bound([each])
                for use in of([each]):
                    stored = isinstance(getattr(use.node, "ctx", None), ast.Store)
                    if use.in_call or not (stored or use.name in known):
                        found.append(use)
                if not isinstance(each, ast.AnnAssign) or each.value:
                    earlier |= bound([each])
        else:
            found += of([node.args])
            found += [u._replace(in_annotation=True) for u in of([getattr(node, "returns", None)])]
            body = node.body if isinstance(node.body, list) else [node.body]
            local, shared = locals_of(node), _declared(body, ast.Global)
            for use in of(body):
                if (is_global := use.is_global or use.name in shared) or use.name not in local:
                    found.append(use._replace(in_call=True, is_global=is_global))
        yield from (use for use in found if use.name not in generic)
    else:
        yield from of(ast.iter_child_nodes(node))


def locals_of(function: Any) -> set[str]:
    body = function.body if isinstance(function.body, list) else [function.body]
    arguments = {n.arg for n in ast.iter_child_nodes(function.args) if isinstance(n, ast.arg)}
    return (arguments | bound(body)) - _declared(body, ast.Global | ast.Nonlocal)


def bound(body: list[Any]) -> set[str]:
    names = set()
    for node in _in_scope(body):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            names.add(name)
    return names


def _declared(body: list[Any], kind: Any) -> set[str]:
    return {name for node in _in_scope(body) if isinstance(node, kind) for name in node.names}


def _in_scope(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _in_scope([node.iter, *node.ifs])
        elif not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield from _in_scope(ast.iter_child_nodes(node))


def excerpt(
    source: Source, node: Any, name: str, changes: Mapping[Any, str], names: Mapping[Use, str]
) -> str:
    """The definition at the left margin, under that name, with its body's lines as they were.

    `changes` replaces expressions, or drops its decorators with "". `names` renames variables.
    """
    edits = dict(changes)
    for use, new in names.items():
        texts = [n for n in source.around(use.node) if isinstance(n, ast.JoinedStr)]
        if not isinstance(use.node, ast.Name):  # what was a closure's variable is global now
            outer = {u.name: to for u, to in names.items() if u.node is use.node}
            inner = ", ".join(each for each in use.node.names if each not in outer)
            edits[use.node] = f"nonlocal {inner}; " * bool(inner) + "global "
            edits[use.node] += ", ".join(outer.values())
        elif new != use.name and texts:  # before Python 3.12, places in an f-string are unreliable
            renamed = {id(u.node): ast.Name(to) for u, to in names.items()}
            edits[texts[-1]] = ast.unparse(copy.deepcopy(texts[-1], renamed))
        elif new != use.name:
            edits[use.node] = new
    lines: list[Any] = [line.encode() for line in source.text.split("\n")]
    lines[node.end_lineno - 1] = lines[node.end_lineno - 1][
        : node.end_col_offset if isinstance(node, ast.Lambda) else None
    ]
    for old in sorted(edits, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        first, last = old.lineno - 1, old.end_lineno - 1
        text = edits[old] + "\n" * (last - first)
        text = f"({text})" if last > first and isinstance(old, ast.expr) else text
        whole = lines[first][: old.col_offset] + text.encode() + lines[last][old.end_col_offset :]
        lines[first : last + 1] = whole.split(b"\n") if edits[old] else [None] * (last + 1 - first)
    head = lines[node.lineno - 1]
    if isinstance(node, ast.Lambda):
        text = b"\n".join([head[node.col_offset :], *lines[node.lineno : node.end_lineno]]).decode()
        return f"{name} = ({text})" if "\n" in text else f"{name} = {text}"
    keyword = b"class" if isinstance(node, ast.ClassDef) else b"def"
    before, _, after = head.partition(keyword)
    lines[node.lineno - 1] = before + keyword + after.replace(node.name.encode(), name.encode(), 1)
    strings: list[Any] = [n for n in ast.walk(node) if isinstance(n, ast.Constant | ast.JoinedStr)]
    quoted = {row for each in strings for row in range(each.lineno, each.end_lineno)}
    return b"\n".join(
        lines[row] if row in quoted else lines[row].removeprefix(head[: node.col_offset])
        for row in range(first_line(node) - 1, node.end_lineno)
        if lines[row] is not None
    ).decode()
