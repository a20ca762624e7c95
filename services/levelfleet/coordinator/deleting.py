"""Deletes jobs."""

import secrets
import shutil
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from levelfleet.coordinator.mirrors import mirror_folder
from levelfleet.core.errors import BadInput
from levelfleet.store.disk import has_plenty
from levelfleet.store.jobs import Store, StoredJob

_TRASH = "trash"


def delete_jobs(store: Store, job_ids: Collection[str]) -> list[Path]:
    """All of them or none. Returns the paths to `remove`."""
    jobs = jobs_to_delete(store, job_ids)
    with store.transaction():
        for job in jobs:
            job.forget()
    return store.unused_uploads(job.id for job in jobs) + folders_of(jobs)


def jobs_to_delete(store: Store, job_ids: Collection[str]) -> list[StoredJob]:
    """With their children. Refuses if any has to stay. It only reads."""
    found, given = {}, set(job_ids)
    for job in map(store.job, job_ids):
        if not job.has_ended:
            raise BadInput(f"job {job.id} is {job['state']}; cancel it first")
        if (pipeline := job["pipeline_id"]) and pipeline not in given:
            raise BadInput(f"job {job.id} is part of a pipeline; delete {pipeline}")
        for each in (job, *job.descendants()):
            for held in each.waiting_users():
                raise BadInput(f"job {held.id} is waiting to use job {each.id}; cancel it first")
            found[each.id] = each
    return list(found.values())


def leftovers(store: Store) -> list[Path]:
    """Of deletions that a crash cut short."""
    trash = store.home.glob(f"{_TRASH}/*")
    return [path for path in (*folders_of(store.deleted_jobs()), *trash) if path.exists()]


def remove(home: Path, paths: list[Path]) -> None:
    """They are gone at once. Their space is freed in the background, unless it is needed now."""
    for path in paths:
        if not path.is_dir():
            path.unlink(missing_ok=True)
            continue
        if has_plenty(home):
            with suppress(OSError):  # as when it is on another disk
                (trash := home / _TRASH).mkdir(exist_ok=True)
                moved = path.rename(trash / secrets.token_hex(8))
                _shredders().submit(shutil.rmtree, moved, ignore_errors=True)
                continue
        shutil.rmtree(path, ignore_errors=True)


def finish_removing() -> None:
    """Python does this when it exits in the usual way."""
    _shredders().shutdown()
    _shredders.cache_clear()


@cache
def _shredders() -> ThreadPoolExecutor:
    """A disk may take a millisecond to free each file, but can free many at once."""
    return ThreadPoolExecutor(16)


def folders_of(jobs: Iterable[StoredJob]) -> list[Path]:
    return [path for job in jobs for path in (job.folder, mirror_folder(job.store.home, job.id))]
