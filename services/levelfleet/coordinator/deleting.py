"""Deletes jobs."""

import re
import shutil
from pathlib import Path

from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.core.errors import BadInput
from levelfleet.core.formats.layout import JOB_ID
from levelfleet.spec.references import UPLOAD
from levelfleet.store.database import ENDED
from levelfleet.store.inputs import upload_path


def delete_job(lifecycle: Lifecycle, job_id: str) -> list[Path]:
    """Returns the paths to `remove`. Its row stays, as its spec says what its heirs trained on."""
    folders = folders_to_delete(lifecycle, job_id)
    with lifecycle.store.transaction():
        for each in _with_members(lifecycle, job_id):
            _forget(lifecycle, each)
    return _unused_uploads(lifecycle) + folders


def folders_to_delete(lifecycle: Lifecycle, job_id: str) -> list[Path]:
    """Refuses if the job has to stay. It only reads."""
    job, ids = lifecycle.job(job_id), _with_members(lifecycle, job_id)
    if job["state"] not in ENDED:
        raise BadInput(f"job {job_id} is {job['state']}; cancel it first")
    if job["pipeline_id"]:
        raise BadInput(f"job {job_id} is part of a pipeline; delete {job['pipeline_id']}")
    for each in ids:
        sql = "SELECT id FROM jobs WHERE held AND state = 'queued' AND instr(spec, ?)"
        if heir := lifecycle.store.one(sql, each):
            raise BadInput(f"job {heir['id']} is waiting to use job {each}; cancel it first")
    return [path for each in ids for path in _folders(lifecycle, each)]


def _with_members(lifecycle: Lifecycle, job_id: str) -> list[str]:
    return [job_id, *(member["id"] for member in lifecycle.members(job_id))]


def _unused_uploads(lifecycle: Lifecycle) -> list[Path]:
    """Those of deleted jobs. One stays while a job descends from it, as it says which levels."""
    rows = lifecycle.store.run("SELECT id, spec, deleted FROM jobs ORDER BY rowid DESC").fetchall()
    needed, named = set(), set()
    for job_id, spec, is_deleted in rows:  # a job names only earlier ones
        named |= set(re.findall(UPLOAD, spec))
        if not is_deleted or job_id in needed:
            needed |= set(re.findall(f"{UPLOAD}|{JOB_ID}", spec))
    return [upload_path(lifecycle.home, name) for name in named - needed]


def leftovers(lifecycle: Lifecycle) -> list[Path]:
    """Of deletions that a crash cut short."""
    rows = lifecycle.store.run("SELECT id FROM jobs WHERE deleted")
    return [path for (job_id,) in rows for path in _folders(lifecycle, job_id) if path.exists()]


def remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _folders(lifecycle: Lifecycle, job_id: str) -> list[Path]:
    return [lifecycle.jobs_folder / job_id, lifecycle.mirrors.folder(job_id)]


def _forget(lifecycle: Lifecycle, job_id: str) -> None:
    for sql in (
        "DELETE FROM attempts WHERE task_id IN (SELECT id FROM tasks WHERE job_id = ?)",
        # The newest stays, or SQLite would hand out ids again that a worker may still know.
        "DELETE FROM tasks WHERE job_id = ? AND id < (SELECT MAX(id) FROM tasks)",
        "DELETE FROM episodes WHERE job_id = ?",
        "DELETE FROM logs WHERE job_id = ?",
        "DELETE FROM requests WHERE job_id = ?",
        "UPDATE jobs SET deleted = 1 WHERE id = ?",
    ):
        lifecycle.store.run(sql, job_id)
