"""A home's store, opened for a moment while no cluster in it can be asked."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from levelfleet.client.elsewhere import jobs_elsewhere
from levelfleet.core.errors import ClusterError, UnknownJob
from levelfleet.core.naming import Named, pick_job, printable
from levelfleet.store.home import Home
from levelfleet.store.jobs import STORE_NAME, Store


@contextmanager
def open_store(home: Home, read_only: bool = True) -> Iterator[Store]:
    require_store(home)
    with closing(Store(home.path, read_only)) as store:
        store.be_brief()
        try:
            yield store
        except sqlite3.DatabaseError as error:
            raise ClusterError(f"cannot use the job store in {home.path}: {error}") from None


def require_store(home: Home) -> None:
    if not (home.path / STORE_NAME).is_file():
        raise UnknownJob(
            f"there are no jobs in {home.path}; give --home, --address or a job's folder"
        )


def stored_id(home: Home, name: str) -> str:
    """Of the job that has this id, an id that starts so, or this name."""
    return stored_ids(home, [name])[0]


def stored_ids(home: Home, names: Iterable[str]) -> list[str]:
    if owner := home.foreign_owner():
        jobs = [Named(j.id, j.name, j.state, j.submitted_at) for j in jobs_elsewhere(home, owner)]
        return [pick_job(name, jobs) for name in names]
    with open_store(home) as store:
        return [store.find(printable(name)).id for name in names]
