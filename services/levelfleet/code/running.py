"""Imports users' code, from a snapshot that stands in for their own files.

Nothing that a spec or a stored file names is imported outside `running`, which the coordinator
never enters.
"""

import importlib
import re
import shutil
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from levelfleet.code.names import HOW_TO_TRUST, CodeError, split, with_colon
from levelfleet.code.script import origin
from levelfleet.code.snapshot import Snapshot


@dataclass(eq=False)
class _Unpacked:
    """A snapshot on disk, and what importing it has made so far."""

    folder: Path
    modules: dict[str, ModuleType] = field(default_factory=dict)
    envs: dict[str, dict[str, Any]] = field(default_factory=dict)


_unpacked: weakref.WeakKeyDictionary[Snapshot, _Unpacked] = weakref.WeakKeyDictionary()
_entered: list[Snapshot | None] = []
one_snapshot = threading.RLock()  # a process has one set of modules
_for_life = ExitStack()
_PREFIX = "levelfleet-code-"
_FRAME = re.compile(rf'File "[^"\n]*/{_PREFIX}[^/"]+/([^"\n]+)", line (\d+)(?:, in (\S+))?')


def may_import() -> bool:
    return bool(_entered)


def current() -> Snapshot | None:
    return _entered[-1] if _entered else None


@contextmanager
def running(snapshot: Snapshot | None) -> Iterator[None]:
    """Allows `load`. With no snapshot, only installed modules can be named.

    It holds for the whole process, so a thread with another snapshot waits. Afterwards, the
    program has its own modules back.
    """
    with ExitStack() as stack:
        is_new = snapshot is not None and snapshot is not current()
        if is_new:
            stack.enter_context(one_snapshot)
        _entered.append(snapshot or current())
        stack.callback(_entered.pop)
        if snapshot and is_new:
            stack.enter_context(_swapped(snapshot))
            for name in snapshot.imports:
                import_module(name)
        yield


def stay_in(snapshot: Snapshot | None) -> None:
    """For a process that serves this snapshot alone, from now on."""
    if not _entered or (snapshot and not current()):
        _for_life.enter_context(running(snapshot))
        if snapshot:  # its later tasks run on other threads
            one_snapshot.release()


def load(name: str) -> Any:
    """What `module:name` stands for."""
    module_name, attribute = split(name)
    module = import_module(module_name)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        close = get_close_matches(attribute, dir(module), n=1)
        hint = f"; did you mean '{module_name}:{close[0]}'?" if close else ""
        raise CodeError(f"the module {module_name} has no {attribute!r}{hint}") from None


def refuse_misspelt(written: Any) -> None:
    """For what is no built-in name: refuses users' code with a dot for its colon, or no module."""
    if meant := with_colon(text := str(written).strip()[:100]):
        raise CodeError(f"a colon comes after the module; did you mean {meant!r}?")
    for module in snapshot.imports if (snapshot := current()) else ():
        if callable(getattr(sys.modules.get(module), text, None)):
            raise CodeError(f"its module comes first; did you mean '{module}:{text}'?")


def import_module(name: str) -> ModuleType:
    if not may_import():
        raise CodeError(
            f"this would import {name[:100]}, which can do anything that you can; {HOW_TO_TRUST}"
        )
    arguments, sys.argv = sys.argv, _CommandLine(sys.argv)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise CodeError(f"there is no module {name}; {_advice_on(name)}") from None
        raise CodeError(f"cannot import {name}: {describe(error)}") from error
    finally:
        sys.argv = arguments


def _advice_on(module: str) -> str:
    files = snapshot.files if (snapshot := current()) else ()
    held = [path[:-3].replace("/", ".") for path in files if path.endswith(".py")]
    close = [each for each in held if each.endswith(f".{module}")]
    for each in close or get_close_matches(module, held, n=1, cutoff=0.75):
        return f"did you mean {each}?"
    return "name its file under `code`, or install it on every node"


def refuse_at_import(deed: str) -> None:
    """For what a script does when it is run, and must not do in each process that imports it."""
    files = (f.f_code for f, _ in traceback.walk_stack(None) if f.f_code.co_name == "<module>")
    if (innermost := next(files, None)) and _PREFIX in innermost.co_filename:
        raise RuntimeError(
            f'it {deed} when it is imported; move that under `if __name__ == "__main__"`'
        )


class _CommandLine(list[str]):
    """A worker has another than the script, so options that were parsed from it would differ."""

    def __getitem__(self, key: Any) -> Any:
        if key != 0:
            refuse_at_import("reads the command line")
        return super().__getitem__(key)


def place_of(error: BaseException) -> str:
    """The last line of a snapshot that it passed through, as `idea.py:12 in forward`, or nothing.

    It goes by the traceback's text, as that of an env's process comes in the message.
    """
    for path, line, function in _FRAME.findall("".join(traceback.format_exception(error)))[-1:]:
        source = (snapshot := current()) and snapshot.files.get(path)
        path, line = (source and origin(source.decode(errors="replace"), int(line))) or (path, line)
        return f"{path}:{line}" + (f" in {function}" if function not in ("", "<module>") else "")
    return ""


def describe(error: BaseException) -> str:
    """An exception of users' code, in one line that begins with where it was raised."""
    text = error.msg if isinstance(error, SyntaxError) else str(error).partition("\n")[0][:1000]
    return ": ".join(filter(None, (place_of(error), type(error).__name__, text)))


def as_written(text: str) -> str:
    """With a snapshot's files under the names that their author knows."""
    return re.sub(rf'(?:(?<=")[^"\n]*|(?<!\S)[^\s"]*)/{_PREFIX}[^/"]+/', "", text)


def folder_of(snapshot: Snapshot) -> Path:
    """It is removed once the snapshot is no longer referred to."""
    if snapshot not in _unpacked:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        weakref.finalize(snapshot, shutil.rmtree, folder, ignore_errors=True)
        for path, data in snapshot.files.items():
            (file := folder / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
            file.chmod(0o700)
        _unpacked[snapshot] = _Unpacked(folder)
    return _unpacked[snapshot].folder


@contextmanager
def _swapped(snapshot: Snapshot) -> Iterator[None]:
    folder, own = str(folder_of(snapshot)), _unpacked[snapshot]
    theirs = _take_modules(snapshot)
    sys.modules.update(own.modules)
    sys.path.insert(0, folder)
    try:
        with _envs_swapped(snapshot, "gymnasium"), _envs_swapped(snapshot, "gym"):
            yield
    finally:
        sys.path.remove(folder)
        own.modules = _take_modules(snapshot)
        sys.modules.update(theirs)


@contextmanager
def _envs_swapped(snapshot: Snapshot, library: str) -> Iterator[None]:
    """Two snapshots, or a snapshot and its program, may each register one id."""

    def registry() -> dict[str, Any]:
        return getattr(sys.modules.get(f"{library}.envs.registration"), "registry", {})

    own, before = _unpacked[snapshot].envs, dict(registry())
    registry().update(own.get(library, {}))
    try:
        yield
    finally:
        envs = registry()
        own[library] = {name: e for name, e in envs.items() if before.get(name) is not e}
        for name, entry in own[library].items():
            # What an installed package has registered stays, as it is not imported again.
            maker = getattr(entry.entry_point, "__module__", None) or str(entry.entry_point)
            if name in before:
                envs[name] = before[name]
            elif re.split("[.:]", maker)[0] in snapshot.modules:
                del envs[name]


def _take_modules(snapshot: Snapshot) -> dict[str, ModuleType]:
    names = [name for name in snapshot.modules if name in sys.modules]
    if packages := tuple(f"{name}." for name in names if hasattr(sys.modules[name], "__path__")):
        names += [name for name in list(sys.modules) if name.startswith(packages)]
    return {name: sys.modules.pop(name) for name in names}
