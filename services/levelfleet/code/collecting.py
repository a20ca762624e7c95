"""Finds the files that a job's code consists of, and reads them."""

import ast
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from levelfleet.code.ignoring import files_in, is_ignored, is_secret
from levelfleet.code.names import CodeError
from levelfleet.code.running import current
from levelfleet.code.snapshot import MAX_BYTES, RESERVED, top_modules
from levelfleet.code.sources import is_own
from levelfleet.core.versions import library_versions


class Collector:
    """Gathers files under the paths that they will have in a snapshot."""

    def __init__(self, folder: Path, follows_program: bool) -> None:
        """`folder` is that of the spec. A program that passes its own objects means the modules
        that it would import itself, and not those that lie in that folder."""
        self._follows_program = follows_program
        self._folder, self._roots = folder, [folder]
        self.found: dict[str, Path] = {}
        self.imports: list[str] = []
        """The modules whose files were listed one by one."""

    def add_listed(self, written: Sequence[str], named: Collection[str]) -> None:
        """`named` are the top-level modules that the spec speaks of."""
        paths, wanted = [self._locate(name) for name in written], set(named)
        for path in (path for path in paths if path.suffix == ".py" and path.is_file()):
            root = self._root_of(path)
            self._add(path, root)
            self._roots.insert(-1, root)
            module = ".".join(path.relative_to(root).with_suffix("").parts)
            if not all(map(str.isidentifier, module.split("."))) or "." in path.stem:
                raise CodeError(f"Python cannot import {path.name}; use only letters, digits and _")
            self.imports.append(module.removesuffix(".__init__"))
            wanted |= imported_by(path.read_bytes())
            for part in path.relative_to(root).parts[:-1][:1]:
                self._add(root / part, root)  # its package, which it may import from by dots
        for path in (path for path in paths if path.suffix != ".py" or not path.is_file()):
            is_package = (path / "__init__.py").is_file() or not _module_at(path, path.name)
            if path.name in wanted and is_package:
                root = path.parent
            elif self._folder.is_relative_to(path) or any(_module_at(path, n) for n in wanted):
                root = path  # as `src` is, with modules in it
            else:
                root = next(
                    (each for each in self._roots if path.is_relative_to(each)), path.parent
                )
            self._add(path, root)

    def add_imported(self, named: Iterable[str], given: Mapping[str, bytes]) -> None:
        """Adds the user's own modules among those named, and all of theirs that those import.

        `given` are files that the snapshot has anyway.
        """
        asked = {(name, True) for name in named}
        scanned: set[str] = set()
        while True:
            for new in self.found.keys() - scanned:
                if new.endswith(".py"):
                    asked |= {(name, False) for name in imported_by(self.found[new].read_bytes())}
            scanned, known = set(self.found), top_modules([*self.found, *given])
            for name, is_named in sorted(asked):
                path = None if name in known else self._find(name, is_named)
                if path and (is_named or not is_ignored(path)):
                    self._add(path, path.parent)
            if scanned == self.found.keys():
                return
            asked = set()

    def read(self) -> dict[str, bytes]:
        sizes = {name: path.stat().st_size for name, path in self.found.items()}
        if (total := sum(sizes.values())) > MAX_BYTES:
            largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
            listed = ", ".join(f"{name} ({sizes[name] / 1e6:,.1f} MB)" for name in largest)
            raise CodeError(
                f"its files come to {total / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:.0f}. "
                f"The largest are {listed}. Name fewer files, or list those in .gitignore"
            )
        return {name: path.read_bytes() for name, path in self.found.items()}

    def _locate(self, name: str) -> Path:
        for folder in (self._folder, Path.cwd()):
            path = Path(os.path.normpath(folder / os.path.expanduser(name)))  # noqa: PTH111
            if os.path.isfile(path) or os.path.isdir(path):  # noqa: PTH112, PTH113 (never raise)
                if is_secret(path):
                    raise CodeError(
                        f"{name} may hold secrets, and a snapshot goes with each policy"
                    )
                if path.suffix == ".ipynb":
                    raise CodeError(
                        f"{name} is a notebook; submit from it, with the classes themselves"
                    )
                return path
        hint = f"; did you mean {name}.py?" if _module_at(self._folder, name) else ""
        raise CodeError(f"there is no file or folder {name[:200]} in {self._folder}{hint}")

    def _root_of(self, path: Path) -> Path:
        """The folder from which Python would import it."""
        root = path.parent
        while (root / "__init__.py").is_file() and root not in (self._folder, root.parent):
            root = root.parent
        return root

    def _add(self, path: Path, root: Path) -> None:
        for file in files_in(path) if path.is_dir() else [path]:
            name = file.relative_to(root).as_posix()
            if not name.isprintable():
                raise CodeError(f"the name of {name!r} is not text; rename it")
            if name.endswith(".py") and name[:-3].removesuffix("/__init__") in RESERVED:
                raise CodeError(f"{file} would hide the library of that name; rename it")
            if (other := self.found.setdefault(name, file)) != file:
                raise CodeError(f"{other} and {file} would both be {name}; rename one")

    def _find(self, name: str, is_named: bool) -> Path | None:
        """Its file or folder, unless it is an installed library."""
        near = next(filter(None, (_module_at(root, name) for root in self._roots)), None)
        if name in RESERVED:
            return near if is_named and near and near.is_file() else None
        known = _on_path(name)
        is_namespace = near and near.is_dir() and not (near / "__init__.py").is_file()
        if not known or (near not in (None, known) and not (is_namespace or self._follows_program)):
            return near
        is_library = "site-packages" in known.parts or not is_own(str(known))
        is_compiled = known.suffix == ".so" or (not is_library and any(known.rglob("*.so")))
        return None if is_library or is_compiled or known.stem != name else known


def _on_path(name: str) -> Path | None:
    """Where this program would import it from."""
    with suppress(ImportError, ValueError):
        if spec := find_spec(name):
            places = [*(spec.submodule_search_locations or ()), spec.origin]
            return next((Path(place) for place in places if place and Path(place).exists()), None)
    return None


def imported_by(source: bytes) -> set[str]:
    """Top-level modules. A file that cannot be parsed says so once it is imported."""
    found = set()
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                found.add(node.module)
    return {name.partition(".")[0] for name in found}


def job_versions() -> dict[str, str]:
    """With the libraries that the running snapshot has imported."""
    if not (snapshot := current()):
        return library_versions()
    sources = (data for path, data in snapshot.files.items() if path.endswith(".py"))
    imported = set().union(*map(imported_by, sources)) & sys.modules.keys()
    return library_versions(sorted(imported - snapshot.modules - RESERVED))


def _module_at(folder: Path, name: str) -> Path | None:
    file, package = folder / f"{name}.py", folder / name
    if not name.isidentifier() or len(name) > 200:
        return None
    if file.is_file() and not (package / "__init__.py").is_file():
        return file
    return package if package.is_dir() and any(package.rglob("*.py")) else None
