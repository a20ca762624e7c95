"""Reads a job's files, wherever they are."""

import json
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache, partial
from typing import TypeVar

from levelfleet.core.errors import BadInput
from levelfleet.core.formats.layout import (
    METRICS_NAME,
    POLICY_NAME,
    REPLAYS_FOLDER,
    SOLUTION_NAME,
    SPEC_NAME,
    inputs_folder,
    task_folder_name,
)
from levelfleet.core.formats.metrics import Row, read_rows
from levelfleet.core.formats.solution import Solution
from levelfleet.envs.replays import Replays
from levelfleet.exporting.subjects import Subject
from levelfleet.jobs.evaluate.spec import PlaySpec
from levelfleet.jobs.status import JobStatus
from levelfleet.spec.base import JobSpec
from levelfleet.spec.job import stored_spec
from levelfleet.spec.references import RANDOM
from levelfleet.spec.training import TrainingSpec

_Job = TypeVar("_Job", bound="JobFiles")


class JobFiles(ABC):
    """A job on a cluster, or its folder."""

    id: str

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


def spec_of(job: JobFiles) -> JobSpec:
    text = job.read(SPEC_NAME)
    try:
        return stored_spec(dict(json.loads(text)))
    except (ValueError, TypeError) as error:
        raise BadInput(f"cannot read the {SPEC_NAME} of job {job.id}: {error}") from None


def metrics_of(job: JobFiles, level: int | None = None) -> list[Row]:
    return read_rows(read_if_there(job, task_folder_name(level) + METRICS_NAME).splitlines(True))


def subject_of(job: JobFiles) -> Subject:
    spec, name = spec_of(job), f"job {job.id}"

    def expert(level: int) -> bytes:
        return read_if_there(job, task_folder_name(level) + POLICY_NAME)

    if not isinstance(spec, TrainingSpec | PlaySpec):
        members = ", ".join(f"{each.id} ({each.name})" for each in job.status().jobs[:12])
        hint = f"; name one of its jobs, such as {members}" if members else ""
        raise BadInput(f"{name} is a {spec.kind} job, with no policy{hint}")
    if spec.kind == "experts":
        return Subject(name, spec.env, expert, partial(_best_route, job), is_expert=True)
    if isinstance(spec, TrainingSpec):
        newest = cache(lambda: read_if_there(job, POLICY_NAME))  # one policy for a whole grid
        return Subject(name, spec.env, lambda level: newest())
    if spec.kind == "replays":
        return Subject(name, spec.env, replays=cache(lambda: _replays_of(job)))
    if spec.policy == RANDOM:
        return Subject(name, spec.env, is_random=True)
    if policy := read_if_there(job, f"inputs/{POLICY_NAME}"):
        return Subject(name, spec.env, lambda level: policy)
    experts = inputs_folder(spec.policy)
    return Subject(
        name, spec.env, lambda n: read_if_there(job, f"{experts}/{n}.safetensors"), is_expert=True
    )


def _replays_of(job: JobFiles) -> Replays:
    if not (parts := [path for path in job.files() if path.startswith(f"{REPLAYS_FOLDER}/part-")]):
        raise BadInput(f"job {job.id} has recorded no replays yet")
    return Replays(map(job.read, parts))


def _best_route(job: JobFiles, level: int) -> bytes:
    """Where nothing has paid yet, the longest way that search keeps shows how far it has got."""
    from levelfleet.jobs.experts.search.checkpoint import SearchCheckpoint

    folder = task_folder_name(level)
    stored = read_if_there(job, folder + SOLUTION_NAME)
    if stored and (actions := Solution.loads(stored).actions):
        return actions
    saved = [path for path in job.files() if path.startswith(f"{folder}checkpoints/step-")]
    if not saved:
        return b""
    state = SearchCheckpoint.loads(job.read(saved[-1]))
    if state.route or not state.search:
        return (state.route or state.best).actions
    tables = (table for _, table in state.search.archive.tables())
    ways = (cell.best.route.actions for table in tables for cell in table.cells.values())
    return state.search.best.actions or max(ways, key=len, default=b"")
