"""Makes jobs of this home from a checked delivery, and runs none of their code."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from levelfleet.coordinator.delivery import Arrival, reading
from levelfleet.coordinator.states import derived_state
from levelfleet.core import layout
from levelfleet.core.errors import BadInput
from levelfleet.core.files import write_atomically, write_json
from levelfleet.exporting.results import Summary
from levelfleet.jobs.kind import kind_for
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.base import JobSpec, read_label, read_tags
from levelfleet.spec.job import stored_spec
from levelfleet.spec.references import replace_references
from levelfleet.spec.training import TrainingSpec, WandbSpec
from levelfleet.store.jobs import Store, StoredJob
from levelfleet.store.origin import Origin, distrust

_WANDB_IS_OFF = (
    "wandb: the import turned it off; to log to your own project, give resume or fork "
    "--set wandb.project=NAME"
)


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
        with reading(arrival.status.id, "files"):
            _adopt(job, arrival.status, set(ids.values()))
        if _wandb_of(arrival.spec):
            job.warn(_WANDB_IS_OFF)
    for job, arrival in reversed(list(zip(jobs, arrivals, strict=True))):
        state, error = derived_state(job)
        job.update(state=state, error=error, **_dates(arrival.status))
        with reading(arrival.status.id, layout.STATUS_NAME):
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
