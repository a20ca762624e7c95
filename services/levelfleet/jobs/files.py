"""Reads a job's files, wherever they are."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from levelfleet.code.snapshot import Snapshot
from levelfleet.core.errors import BadInput
from levelfleet.core.formats.metrics import Row, read_rows
from levelfleet.core.layout import (
    CODE_NAME,
    METRICS_NAME,
    SPEC_NAME,
    SUMMARY_NAME,
    UNTRUSTED_NAME,
    task_folder_name,
)
from levelfleet.exporting.results import Summary
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.base import JobSpec
from levelfleet.spec.envs import as_stored
from levelfleet.spec.job import stored_spec
from levelfleet.spec.registry import implementation

if TYPE_CHECKING:
    from levelfleet.exporting.subjects import Subject

_Job = TypeVar("_Job", bound="JobFiles")
_Parsed = TypeVar("_Parsed")


class JobFiles(ABC):
    """A job on a cluster, or its folder."""

    id: str
    is_own = False
    """Whether it is in the user's own home, or the user has submitted it."""

    @property
    def is_trusted(self) -> bool:
        """Whether its code may run here unasked. That of an imported job waits for `trust`."""
        return self.is_own and not read_if_there(self, UNTRUSTED_NAME)

    @abstractmethod
    def status(self) -> JobStatus: ...

    @abstractmethod
    def files(self) -> list[str]:
        """Paths within the job's folder."""

    @abstractmethod
    def read(self, path: str) -> bytes:
        """One of those files. Raises `BadInput` if there is none."""

    @abstractmethod
    def member(self: _Job, job_id: str) -> _Job:
        """One of a pipeline's jobs."""


def read_if_there(job: JobFiles, path: str) -> bytes:
    with suppress(BadInput):
        return job.read(path)
    return b""


def _parsed(job: JobFiles, name: str, parse: Callable[[bytes], _Parsed]) -> _Parsed:
    text = job.read(name)
    try:
        return parse(text)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadInput(f"cannot read the {name} of job {job.id}: {error}") from None


def spec_of(job: JobFiles) -> JobSpec:
    return _parsed(job, SPEC_NAME, lambda text: stored_spec(dict(json.loads(text))))


def spec_fields(job: JobFiles) -> dict[str, Any]:
    """Unresolved, so that its plug-ins need not be here."""
    return _parsed(job, SPEC_NAME, lambda text: as_stored(dict(json.loads(text))))


def method_and_seed(job: JobFiles) -> tuple[str | None, int | None]:
    """Those of the policy that it trains, or that it has played."""
    if "method" in (spec := spec_fields(job)):
        return spec["method"], spec.get("seed")
    if not read_if_there(job, SUMMARY_NAME):
        return None, None
    summary = _parsed(job, SUMMARY_NAME, Summary.loads)
    return summary.method, summary.training_seed


def metrics_of(job: JobFiles, level: int | None = None) -> list[Row]:
    return read_rows(read_if_there(job, task_folder_name(level) + METRICS_NAME).splitlines(True))


def subject_of(job: JobFiles) -> "Subject":
    spec = spec_of(job)
    subject = implementation(spec.implementation).subject(job, spec)
    if code := spec.code:
        return replace(subject, code=cache(lambda: Snapshot.loads(job.read(CODE_NAME), code.hash)))
    return subject
