"""How a spec names users' code, and keeps what the coordinator must know without running it."""

import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any
from weakref import WeakValueDictionary

import xxhash
from pydantic import AfterValidator, Field

from levelfleet.code.names import CodeError
from levelfleet.code.record import CodeRecord
from levelfleet.code.running import describe, load, may_import
from levelfleet.code.snapshot import Snapshot
from levelfleet.core.errors import LevelfleetError, explain_missing_libraries
from levelfleet.core.layout import CODE_NAME, DIFF_NAME
from levelfleet.spec.reading import typed
from levelfleet.spec.values import FieldProblem, Section, suggest

UNTRIED = "it names users' code, which is not run here; submit it with a client"
_records: WeakValueDictionary[str, CodeRecord] = WeakValueDictionary()


class _Options(dict[str, Any]):
    """They can be hashed, as the rest of a spec can."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, sort_keys=True))


def read_options(written: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments for users' code. Unquoted numbers and flags become what they spell."""
    try:
        return _Options(json.loads(json.dumps(typed(dict(written)), allow_nan=False)))
    except (TypeError, ValueError):
        raise ValueError("must hold only text, flags, finite numbers, lists and mappings") from None


def unless_empty(default: Any) -> Any:
    """A field that a resolved spec shows only where it is used, so that recipes stay the same."""
    return Field(default, exclude_if=lambda value: not value)


Options = Annotated[dict[str, Any], AfterValidator(read_options)]


class CodeSpec(Section):
    """The snapshot that was taken of a job's `code`."""

    hash: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    """The SHA-256 that tells it from every other."""
    commit: Annotated[str, Field(pattern="^[0-9a-f]{40,64}$")] | None = None
    """The git commit that its files were based on. The job's `code.diff` has what differed."""
    upload: Annotated[str, Field(pattern="^upload:[0-9a-f]{64}$")]
    """Where the cluster keeps it."""
    passed_over: tuple[str, ...] = unless_empty(())
    """Files of its own `code` in whose place it runs those that its policy was trained with."""
    _kept: CodeRecord | None = None

    @classmethod
    def of(cls, record: CodeRecord, passed_over: tuple[str, ...] = ()) -> "CodeSpec":
        record = _records.setdefault(record.upload_name, record)
        return cls(
            hash=record.snapshot.hash,
            commit=record.commit,
            upload=record.upload_name,
            passed_over=passed_over,
        )

    def model_post_init(self, context: Any) -> None:
        self._kept = _records.get(self.upload)

    @property
    def record(self) -> CodeRecord | None:
        """In the process that took it, which keeps it for as long as any spec names it."""
        return self._kept

    def read_record(self, read: Callable[[str], bytes]) -> CodeRecord:
        """From the files of its job."""
        snapshot = Snapshot.loads(read(CODE_NAME), self.hash)
        return CodeRecord(snapshot, self.commit, read(DIFF_NAME) if self.commit else b"")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CodeSpec) and self.hash == other.hash

    def __hash__(self) -> int:
        return hash(self.hash)


def probed(stored: Any, question: Any, probe: Callable[[], Any]) -> str:
    """The value of a section's field `probed`: what trying users' code has shown, as JSON text.

    `probe` runs at the client, and returns JSON. The `stored` value is kept for as long as it
    answers the same `question`, which is all of the section that the answer depends on.
    """
    key = xxhash.xxh3_64_hexdigest(json.dumps(question, sort_keys=True).encode())
    if isinstance(stored, str) and stored.startswith(f"{key} "):
        return stored
    if not may_import():
        raise CodeError(UNTRIED)
    with trial():
        return f"{key} {json.dumps(probe())}"


def facts(field: str) -> Any:
    """What the probe returned."""
    return json.loads(field.partition(" ")[2])


def without_probes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_probes(item) for key, item in value.items() if key != "probed"}
    return list(map(without_probes, value)) if isinstance(value, list) else value


@contextmanager
def trial() -> Iterator[None]:
    """A trial is no part of the run: it opens no debugger, and leaves stdout to results."""
    hook, sys.breakpointhook = sys.breakpointhook, lambda *arguments, **options: None
    try:
        with redirect_stdout(sys.stderr), explain_missing_libraries():
            yield
    except (LevelfleetError, FieldProblem):
        raise
    except (Exception, SystemExit) as error:
        raise CodeError(describe(error)) from error
    finally:
        sys.breakpointhook = hook


def parameters_of(name: str, given: int) -> dict[str, inspect.Parameter]:
    """Those of a class or a function that come after the `given` ones, which we pass ourselves."""
    if not callable(target := load(name)):
        raise CodeError(f"{name} is a {type(target).__name__}, and not a class or a function")
    found = list(inspect.signature(target).parameters.values())
    return {p.name: p for n, p in enumerate(found) if n >= given or p.kind >= p.VAR_POSITIONAL}


def check_options(name: str, options: Mapping[str, Any], given: int) -> None:
    """Refuses keyword arguments that it does not take, and asks for those that it needs."""
    parameters = parameters_of(name, given).values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    known = [p.name for p in named]
    for key in () if any(p.kind is p.VAR_KEYWORD for p in parameters) else options:
        if key not in known:
            hint = suggest(key, known) if known else "it takes none"
            raise CodeError(f"{name} has no option {key[:60]!r}; {hint}")
    for each in named:
        if each.default is each.empty and each.name not in options:
            raise CodeError(f"{name} needs the option {each.name!r}")
