"""Takes in the files of another home's job, checks them, and runs none of their code."""

import json
import os
import re
import secrets
import shutil
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from levelfleet.core import layout
from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.formats import policy
from levelfleet.core.formats.solution import Solution
from levelfleet.core.formats.tensors import check_whole
from levelfleet.envs.replays import REPLAY_FORMAT
from levelfleet.exporting.results import Comparison, Summary
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.base import JobSpec
from levelfleet.spec.code import without_probes
from levelfleet.spec.job import stored_spec
from levelfleet.spec.references import UPLOAD
from levelfleet.store.disk import check_room
from levelfleet.store.folders import files_in
from levelfleet.store.history import History
from levelfleet.store.origin import Origin
from levelfleet.transport.status import job_status, load_status

INCOMING = "incoming"
"""The folder of a home in which files wait until they have been checked."""
_FORMATS = (
    policy.POLICY_FORMAT, policy.CHECKPOINT_FORMAT, policy.SEARCH_FORMAT, policy.EXPERIENCE_FORMAT,
    REPLAY_FORMAT,
)  # fmt: skip
_DOCUMENTS: dict[str, Any] = {
    layout.SUMMARY_NAME: Summary.loads,
    layout.COMPARISON_NAME: Comparison.loads,
    layout.SOLUTION_NAME: Solution.loads,
    layout.VERSIONS_NAME: json.loads,
}
_LABELS = ("name", "method", "tags", "wandb", "changes", "env_build")
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, TaskError)
_MAX_PATH = 200


@dataclass(frozen=True)
class Arrival:
    """One job whose files are whole."""

    folder: Path
    spec: JobSpec
    status: JobStatus
    names_code: bool


class Delivery:
    """The files of a job, and of its pipeline's jobs, on their way into a home."""

    def __init__(self, home: Path) -> None:
        self.folder = home / INCOMING / secrets.token_hex(6)
        self._ids: dict[str, None] = {}

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def add(self, job_id: str, path: str, data: bytes) -> None:
        """Appends to a file. The first job that is named is the one that holds any others."""
        is_plain = path.isprintable() and {"", ".", ".."}.isdisjoint(path.split("/"))
        if not (re.fullmatch(layout.JOB_ID, job_id) and is_plain and len(path) <= _MAX_PATH):
            raise BadInput(f"{f'{job_id}/{path}'[:_MAX_PATH]!r} is no path of a job's file")
        self._ids[job_id] = None
        (target := self.folder / job_id / path).parent.mkdir(parents=True, exist_ok=True)
        check_room(self.folder, len(data))
        with target.open("ab") as file:
            file.write(data)

    def check(self) -> list[Arrival]:
        """It reads every file. A pipeline comes first, and then its jobs in their order."""
        if not self._ids:
            raise BadInput("there are no files to import")
        first = self._check(next(iter(self._ids)))
        members, lowest = [], []
        for child in (self._check(each.id) for each in first.status.jobs):
            lowest += (own := [self._check(each.id) for each in child.status.jobs])
            members += [child, *own]
        ids = [each.status.id for each in (first, *members)]
        if ids != list(self._ids) or any(member.status.jobs for member in lowest):
            raise BadInput(f"these are not the jobs that the status of job {ids[0]} lists")
        if len(first.status.jobs) < len(first.spec.children):
            raise BadInput(f"job {ids[0]} lacks some of its jobs; download the whole pipeline")
        return [first, *members]

    def _check(self, job_id: str) -> Arrival:
        folder = self.folder / job_id
        with reading(job_id, layout.STATUS_NAME):
            if not re.fullmatch(layout.JOB_ID, job_id):
                raise BadInput("that is no job's id")
            status = job_status(load_status((folder / layout.STATUS_NAME).read_bytes()))
        with reading(job_id, layout.SPEC_NAME):
            spec = stored_spec(json.loads((folder / layout.SPEC_NAME).read_bytes()))
            if (status.id, status.kind) != (job_id, spec.kind):
                raise BadInput(f"it is not that of the job in {layout.STATUS_NAME}")
            names_code = _names_code({"values": [trial.values for trial in status.trials]})
        with reading(job_id, layout.CODE_NAME):
            if spec.code and not spec.children:
                spec.code.read_record(lambda name: (folder / name).read_bytes())
        with reading(job_id, layout.CHANGES_NAME):
            for change in History(folder).changes:
                str(change)
        with reading(job_id, layout.ORIGIN_NAME):
            Origin.read(folder)
        with reading(job_id, layout.POLICY_NAME):
            if status.policy:
                policy.POLICY_FORMAT.loads((folder / layout.POLICY_NAME).read_bytes())
        with reading(job_id, layout.SPEC_NAME):
            names_code |= not spec.children and _names_code(spec.to_dict())
        for name in files_in(folder):
            # What was set aside after a fault may be the very file that was damaged.
            if not re.match(rf"({layout.LEVELS_FOLDER}/\d+/)?{layout.REWOUND_FOLDER}/", name):
                with reading(job_id, name):
                    names_code |= _names_code(_header_of(folder / name))
        return Arrival(folder, spec, status, names_code)


def _header_of(path: Path) -> dict[str, Any]:
    """Checks a file, and syncs it. Only policies and replays have headers that can name code."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        data = file.read()
    if path.name in _DOCUMENTS:
        _DOCUMENTS[path.name](data)
    if path.name == layout.INPUTS_INDEX and any("/" in name for name in json.loads(data)):
        raise BadInput("it lists a file outside its folder")
    if not (known := next((each for each in _FORMATS if each.is_format_of(data)), None)):
        if path.suffix == ".safetensors":
            check_whole(data)
        return {}
    header = known.loads(data)[0]
    return header if known in (policy.POLICY_FORMAT, REPLAY_FORMAT) else {}


def _names_code(fields: Mapping[str, Any]) -> bool:
    """Of a spec or a header. It errs towards yes: whatever is imported is named with a colon."""
    if fields.get("code") or fields.get("trust_code"):
        return True
    rest = without_probes({key: value for key, value in fields.items() if key not in _LABELS})
    rest["written"] = json.loads(rest.get("written") or "null")
    return ":" in re.sub(UPLOAD, "", json.dumps(rest, separators=(",", "=")))


@contextmanager
def reading(job_id: str, name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise BadInput(f"job {job_id[:60]} lacks its {Path(error.filename).name}") from None
    except (IsADirectoryError, sqlite3.IntegrityError, OverflowError, *_UNREADABLE) as error:
        cause = error if isinstance(error, BadInput) else "it is damaged"
        raise BadInput(f"cannot use the {name} of job {job_id[:60]}: {cause}") from None
