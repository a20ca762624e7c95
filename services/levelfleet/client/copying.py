"""Forks, imports and trusts jobs in a home, whether or not a cluster runs there."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from levelfleet.client.client import Client, checkpoint_step
from levelfleet.client.handle import JobHandle
from levelfleet.client.importing import files_to_import, parts_of
from levelfleet.client.offline import find_job, stored_job
from levelfleet.client.stored import stored_id
from levelfleet.coordinator.delivery import Delivery
from levelfleet.coordinator.forking import spec_of_fork
from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.core.errors import BadInput, UnknownJob
from levelfleet.core.settings import Settings
from levelfleet.spec.reading import plain
from levelfleet.store.home import Home, PathLike


def fork_job(
    job: str,
    changes: Mapping[str, Any] | None = None,
    *,
    home: PathLike | None = None,
    address: str | None = None,
) -> JobHandle:
    """Queues a fork of `ID` or `ID@STEPS`. With no cluster, it waits in the home for one."""
    job_id, steps = _job_and_step(job, home, address)
    if address or (folder := Home(home)).cluster():
        return Client(address, home=home).job(job_id).fork(steps, changes)
    with _lifecycle(folder) as lifecycle:
        spec = spec_of_fork(lifecycle.job(job_id), plain(dict(changes or {})))
        fork_id = lifecycle.fork(job_id, checkpoint_step(steps), spec)
    return stored_job(folder, fork_id)


def import_job(
    folder: PathLike,
    *,
    trust_code: bool = False,
    new_id: bool = False,
    home: PathLike | None = None,
    address: str | None = None,
) -> JobHandle:
    """As `Client.import_job`, but it needs no cluster."""
    if address or (target := Home(home)).cluster():
        return Client(address, home=home).import_job(folder, trust_code=trust_code, new_id=new_id)
    files = files_to_import(folder)
    with _lifecycle(target) as lifecycle, closing(Delivery(target.path)) as delivery:
        for part in parts_of(files):
            delivery.add(part.job_id, part.path, part.data)
        job_id = lifecycle.take_in(delivery.check(), trust_code, new_id)
    return stored_job(target, job_id)


def trust_job(job: str, *, home: PathLike | None = None, address: str | None = None) -> JobHandle:
    """As `Job.trust`, but it needs no cluster."""
    if address or (folder := Home(home)).cluster():
        (found := Client(address, home=home).job(job)).trust()
        return found
    job_id = stored_id(folder, job)  # before the lock, which would make a home of any folder
    with _lifecycle(folder) as lifecycle:
        lifecycle.trust(job_id)
    return stored_job(folder, job_id)


def _job_and_step(text: str, home: PathLike | None, address: str | None) -> tuple[str, str | None]:
    """A name may have an @ of its own."""
    name, _, steps = text.rpartition("@")
    if name:
        with suppress(UnknownJob):
            return find_job(text, home, address).id, None
    return find_job(name or text, home, address).id, steps if name else None


@contextmanager
def _lifecycle(home: Home) -> Iterator[Lifecycle]:
    with home.owned():
        lifecycle = Lifecycle(home.path, Settings.from_environment())
        try:
            yield lifecycle
        except OSError as error:
            raise BadInput(f"cannot copy into {home.path}: {error.strerror}") from None
        finally:
            lifecycle.store.close()
