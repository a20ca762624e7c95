"""Takes the snapshot of each job's code, while a client resolves a spec."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from levelfleet.code.collecting import Collector
from levelfleet.code.names import CodeError, acts_by_users_code, is_code_name, module_in
from levelfleet.code.record import CodeRecord, git_state
from levelfleet.code.running import running
from levelfleet.code.script import Script
from levelfleet.code.snapshot import Snapshot, snapshot_in
from levelfleet.core.layout import CODE_NAME
from levelfleet.spec.base import JobSpec
from levelfleet.spec.code import CodeSpec, trial, without_probes
from levelfleet.spec.references import find_file, read_reference
from levelfleet.spec.registry import entry_points
from levelfleet.spec.values import as_list, blame, check, flag

_LABELS = ("name", "tags", "method", "code", "wandb", "policy", "init_from")


class Inheritance(NamedTuple):
    """The code that a policy was trained with."""

    record: CodeRecord
    is_needed: bool
    """Whether the policy acts by it."""
    is_trusted: bool = True


CodeOf = Callable[[str], Inheritance | None]
"""From the id of a job."""


class Workspace:
    """A spec's folder, and the program that submits it."""

    def __init__(
        self,
        folder: Path,
        code_of: CodeOf = lambda job: None,
        is_remote: bool = False,
        id_of: Callable[[str], str] | None = None,
    ) -> None:
        """If the job `is_remote`, the envs that the program has registered must go with it."""
        self.folder, self.script = folder, Script()
        self.id_of = cache(id_of) if id_of else None
        """From a job's name, or the start of its id."""
        self._code_of, self._is_remote = cache(code_of), is_remote
        self._taken: dict[Any, CodeRecord | None] = {}

    @contextmanager
    def entered(
        self, written: dict[str, Any], earlier: Mapping[str, JobSpec]
    ) -> Iterator[dict[str, Any]]:
        """Gives one job's fields with `code` resolved, and lets that code be imported meanwhile.

        `earlier` are the jobs before it in its pipeline.
        """
        with blame("policy"):
            inherited = self._inherited(written, earlier)
        with blame("code"):
            try:
                code = self._code(written, inherited)
            except OSError as error:
                raise CodeError(f"cannot read {error.filename}: {error.strerror}") from None
        if not (isinstance(was := written.get("code"), dict) and code and code.hash == was["hash"]):
            written = without_probes(written)
        with ExitStack() as stack:
            with blame("code"), trial():
                stack.enter_context(running(code.record.snapshot if code and code.record else None))
            yield written | {"code": code}

    def _code(self, written: dict[str, Any], inherited: Inheritance | None) -> CodeSpec | None:
        code: CodeSpec | None
        if isinstance(listed := written.get("code"), dict) and "hash" in listed:
            code = check(CodeSpec, listed, "code")
            if not (own := code.record or self._beside_spec(code)):
                raise CodeError(f"its snapshot is not here; put its {CODE_NAME} beside the spec")
            code = CodeSpec.of(own, code.passed_over)
        else:
            own = self._take(written, inherited.record.snapshot.files if inherited else {})
            code = CodeSpec.of(own) if own else None
        if not (inherited and own):
            return CodeSpec.of(inherited.record) if inherited else code
        ours, theirs = own.snapshot, inherited.record.snapshot
        files = ours.files | theirs.files if inherited.is_needed else theirs.files | ours.files
        if files == ours.files and set(theirs.imports) <= set(ours.imports):
            return code
        passed_over = tuple(name for name, data in ours.files.items() if files[name] != data)
        if files == theirs.files:
            return CodeSpec.of(inherited.record, passed_over)
        joined = Snapshot(files, theirs.imports + ours.imports)
        return CodeSpec.of(CodeRecord(joined, own.commit, own.diff), passed_over)

    def _take(self, written: dict[str, Any], inherited: Mapping[str, bytes]) -> CodeRecord | None:
        listed = as_list(written.get("code") or [])
        if not all(isinstance(name, str) and name.strip() for name in listed):
            raise CodeError("must be the path of a file or a folder, or a list of those")
        texts = set(_texts({key: value for key, value in written.items() if key not in _LABELS}))
        named = {module.partition(".")[0] for module in map(module_in, texts) if module}
        if (listed or named or self._is_remote) and not inherited:
            named |= self._register(texts)
        if not (listed or named):
            return None
        key = (tuple(listed), frozenset(named), tuple(inherited), *self.script.files.values())
        if key not in self._taken:
            self._taken[key] = self._collect(listed, named, inherited)
        return self._taken[key]

    def _register(self, texts: set[str]) -> set[str]:
        """The modules that will register those envs which this program has."""
        ids = {text.strip().removeprefix("gym/") for text in texts}
        if "gymnasium" not in sys.modules and "gym" not in sys.modules:
            return set()
        found = list(filter(self.script.register, sorted(ids - entry_points("envs").keys())))
        return set(self.script.imports) if found else set()

    def _collect(
        self, listed: list[str], named: set[str], inherited: Mapping[str, bytes]
    ) -> CodeRecord | None:
        is_scripted = any(f"{name}.py" in self.script.files for name in named)
        written = self.script.files if is_scripted else {}
        collector = Collector(self.folder, follows_program=bool(self.script.modules) and not listed)
        collector.add_listed(listed, named)
        collector.add_imported(
            named | self.script.modules if written else named, {**inherited, **written}
        )
        if not (files := collector.read() | written):
            if listed:
                raise CodeError(f"all that is in {', '.join(listed)[:200]} is hidden or ignored")
            return None
        snapshot = Snapshot(files, [*collector.imports, *(self.script.imports if written else ())])
        return CodeRecord(snapshot, *git_state(self.folder, collector.found.values()))

    def _beside_spec(self, code: CodeSpec) -> CodeRecord | None:
        """As in a job's folder."""
        with suppress(FileNotFoundError):
            return code.read_record(lambda name: (self.folder / name).read_bytes())
        return None

    def _inherited(
        self, written: dict[str, Any], earlier: Mapping[str, JobSpec]
    ) -> Inheritance | None:
        policy = written.get("policy")
        if not isinstance(policy, str):
            return None
        reference = read_reference("policy", policy)
        if reference and (source := earlier.get(reference.job[1:])):
            record = source.code.record if source.code else None
            return Inheritance(record, acts_by_users_code(source.to_dict())) if record else None
        is_trusted = flag(written.get("trust_code"))
        if reference:
            found = None if reference.job.startswith("$") else self._code_of(reference.job)
            if not found or found.is_trusted or is_trusted:
                return found
            raise CodeError(
                "it is a remote job, or an imported one, with code of its own that would run here; "
                "if you trust it, set trust_code: true"
            )
        if is_trusted and policy.strip().lower().endswith(".safetensors"):
            from levelfleet.core.formats.policy import POLICY_FORMAT  # with NumPy

            header = POLICY_FORMAT.loads(find_file(policy.strip(), self.folder).read_bytes())[0]
            if snapshot := snapshot_in(header):
                return Inheritance(CodeRecord(snapshot), acts_by_users_code(header))
        return None


def _texts(value: Any) -> Iterator[str]:
    """Those of its keys and values that may name code or an env."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from filter(is_code_name, value)
        yield from _texts([item for key, item in value.items() if key != "probed"])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
