"""Takes in the files of another home's job, checks them, and runs none of their code."""

import json
import os
import re
import secrets
import shutil
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from levelfleet.coordinator.states import derived_state
from levelfleet.core import layout
from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.files import write_atomically, write_json
from levelfleet.core.formats import policy
from levelfleet.core.formats.solution import Solution
from levelfleet.core.formats.tensors import check_whole
from levelfleet.envs.replays import REPLAY_FORMAT
from levelfleet.exporting.results import Comparison, Summary
from levelfleet.jobs.kind import kind_for
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.base import JobSpec, read_label, read_tags
from levelfleet.spec.code import without_probes
from levelfleet.spec.job import stored_spec
from levelfleet.spec.references import UPLOAD, replace_references
from levelfleet.spec.training import TrainingSpec, WandbSpec
from levelfleet.store.disk import check_room
from levelfleet.store.folders import files_in
from levelfleet.store.history import History
from levelfleet.store.jobs import Store, StoredJob
from levelfleet.store.origin import Origin, distrust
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
_WANDB_IS_OFF = (
    "wandb: the import turned it off; to log to your own project, give resume or fork "
    "--set wandb.project=NAME"
)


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
        with _reading(job_id, layout.STATUS_NAME):
            if not re.fullmatch(layout.JOB_ID, job_id):
                raise BadInput("that is no job's id")
            status = job_status(load_status((folder / layout.STATUS_NAME).read_bytes()))
        with _reading(job_id, layout.SPEC_NAME):
            spec = stored_spec(json.loads((folder / layout.SPEC_NAME).read_bytes()))
            if (status.id, status.kind) != (job_id, spec.kind):
                raise BadInput(f"it is not that of the job in {layout.STATUS_NAME}")
            names_code = _names_code({"values": [trial.values for trial in status.trials]})
        with _reading(job_id, layout.CODE_NAME):
            if spec.code and not spec.children:
                spec.code.read_record(lambda name: (folder / name).read_bytes())
        with _reading(job_id, layout.CHANGES_NAME):
            for change in History(folder).changes:
                str(change)
        with _reading(job_id, layout.ORIGIN_NAME):
            Origin.read(folder)
        with _reading(job_id, layout.POLICY_NAME):
            if status.policy:
                policy.POLICY_FORMAT.loads((folder / layout.POLICY_NAME).read_bytes())
        with _reading(job_id, layout.SPEC_NAME):
            names_code |= not spec.children and _names_code(spec.to_dict())
        for name in files_in(folder):
            # What was set aside after a fault may be the very file that was damaged.
            if not re.match(rf"({layout.LEVELS_FOLDER}/\d+/)?{layout.REWOUND_FOLDER}/", name):
                with _reading(job_id, name):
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
def _reading(job_id: str, name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise BadInput(f"job {job_id[:60]} lacks its {Path(error.filename).name}") from None
    except (IsADirectoryError, sqlite3.IntegrityError, OverflowError, *_UNREADABLE) as error:
        cause = error if isinstance(error, BadInput) else "it is damaged"
        raise BadInput(f"cannot use the {name} of job {job_id[:60]}: {cause}") from None


def adopt_all(
    store: Store, arrivals: list[Arrival], ids: Mapping[str, str], is_trusted: bool, undo: ExitStack
) -> list[StoredJob]:
    """Within a transaction. `ids` are those that they take here; `undo` takes the files back."""
    jobs: list[StoredJob] = []
    parents = {child.id: ids[each.status.id] for each in arrivals for child in each.status.jobs}
    for arrival in arrivals:
        status, job_id = arrival.status, ids[arrival.status.id]
        if store.jobs("id = ? AND NOT deleted", job_id):
            raise BadInput(
                f"job {job_id} is in this home already; give --new-id, or new_id=True, to keep both"
            )
        spec = arrival.spec if job_id == status.id else _renumber(arrival, ids)
        if _wandb_of(spec):
            spec = spec.model_copy(update={"wandb": None})
            write_json(arrival.folder / layout.SPEC_NAME, spec.to_dict())
        job = store.add_job_again(job_id, spec, parents.get(status.id))
        (arrival.folder / layout.UNTRUSTED_NAME).unlink(missing_ok=True)
        if not is_trusted and any(each.names_code for each in arrivals):
            distrust(arrival.folder)
        replace(Origin.read(arrival.folder), imported_from=status.folder).write(arrival.folder)
        _move_in(arrival.folder, job.folder, undo)
        jobs.append(job)
    for job, arrival in zip(jobs, arrivals, strict=True):
        with _reading(arrival.status.id, "files"):
            _adopt(job, arrival.status, set(ids.values()))
        if _wandb_of(arrival.spec):
            job.warn(_WANDB_IS_OFF)
    for job, arrival in reversed(list(zip(jobs, arrivals, strict=True))):
        state, error = derived_state(job)
        job.update(state=state, error=error, **_dates(arrival.status))
        with _reading(arrival.status.id, layout.STATUS_NAME):
            job.update(**_labels(job, arrival.status))
    return jobs


def _wandb_of(spec: JobSpec) -> WandbSpec | None:
    """Its author chose the project, but it would be written to with the key of this home's user."""
    return spec.wandb if isinstance(spec, TrainingSpec) else None


def _adopt(job: StoredJob, status: JobStatus, together: set[str]) -> None:
    job.log("info", f"imported from {status.folder}, where it was {status.state}")
    job.update(cancelling=True, warnings=json.dumps(status.warnings))  # so that no task is queued
    kind_for(job).adopt(status)
    if not (status.jobs or job.tasks.count()):
        state = "failed" if status.state == "failed" else "cancelled"
        job.tasks.add("wait", state=state, error=status.error)
        job.update(held=True)
        for source in {reference.job for reference in job.spec.references()} & together:
            job.await_job(source)


def _labels(job: StoredJob, status: JobStatus) -> dict[str, Any]:
    """They may have changed since it was submitted. The last release wrote no method there."""
    summary = job.folder / layout.SUMMARY_NAME
    method = Summary.loads(summary.read_bytes()).method if summary.exists() else status.method
    labels = {"name": read_label(status.name), "tags": json.dumps(read_tags(status.tags))}
    return labels | {"method": job["method"] or method}


def _dates(status: JobStatus) -> dict[str, Any]:
    dates = {name: getattr(status, name) for name in ("submitted_at", "started_at", "seconds_run")}
    return dates | {"finished_at": status.finished_at or status.started_at or status.submitted_at}


def _move_in(source: Path, target: Path, undo: ExitStack) -> None:
    """A folder that no job owns is left by a crash, or by a store that was lost."""
    target.parent.mkdir(exist_ok=True)
    if target.exists():
        undo.callback(target.rename(source.with_suffix(".replaced")).rename, target)
    undo.callback(source.rename(target).rename, source)


def _renumber(arrival: Arrival, ids: Mapping[str, str]) -> JobSpec:
    """Puts the new ids into its files. Returns its spec."""
    folder, fields = arrival.folder, arrival.spec.to_dict()
    replace_references(fields, arrival.spec.sources, lambda job: [ids.get(job, job)])
    write_json(folder / layout.SPEC_NAME, fields)
    if (path := folder / layout.SUMMARY_NAME).exists():
        summary = replace(Summary.loads(path.read_bytes()), job=ids[arrival.status.id])
        write_atomically(path, summary.dumps())
    for inputs in list(folder.glob(layout.inputs_folder("*"))):
        inputs.rename(inputs.with_name(ids.get(inputs.name, inputs.name)))
    return stored_spec(fields)
