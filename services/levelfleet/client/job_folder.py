"""A job that is read from its folder, with no cluster."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from levelfleet.client.handle import JobHandle
from levelfleet.client.housekeeping import Call
from levelfleet.core import layout
from levelfleet.core.errors import BadInput, TaskError, UnknownJob
from levelfleet.core.files import user_path
from levelfleet.core.formats.metrics import MetricsFile
from levelfleet.core.formats.solution import Solution
from levelfleet.core.naming import is_id
from levelfleet.exporting.results import Summary
from levelfleet.jobs.files import read_if_there, spec_of
from levelfleet.jobs.status import game_returns_in
from levelfleet.store.folders import file_in, files_in
from levelfleet.store.home import PathLike
from levelfleet.transport.status import job_status, load_status, move_paths
from levelfleet.transport.v1 import jobs_pb2


class JobFolder(JobHandle):
    """One in a home, or a download. `call` asks the home's store."""

    def __init__(self, path: PathLike, call: Call | None = None) -> None:
        path = user_path(path)
        if not os.path.isfile(path / layout.SPEC_NAME):  # noqa: PTH113 (it never raises)
            raise UnknownJob(f"{str(path)[-200:]} is neither a job's id nor a job's folder")
        self.path, self.id, self._home_call = path, path.name, call
        self.is_own = call is not None

    def __repr__(self) -> str:
        return f"JobFolder({str(self.path)!r})"

    def _call(self, method: str, request: Any) -> Any:
        if not self._home_call:
            raise BadInput(f"{self.path} is opened as a folder; open the job by its id or name")
        return self._home_call(method, request)

    def _message(self) -> jobs_pb2.Job:
        if self._home_call:
            return self._call("Status", jobs_pb2.JobRequest(job_id=self.id))
        stored = read_if_there(self, layout.STATUS_NAME)
        try:
            job = self._moved_here(load_status(stored)) if stored else self._guess()
            job_status(job)  # its comparison is text, which may be damaged too
            return job
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadInput(f"cannot read the job in {self.path}: {error}") from None

    def files(self) -> list[str]:
        return files_in(self.path)

    def read(self, path: str) -> bytes:
        if not (found := file_in(self.path, path)):
            raise BadInput(f"{self.path} has no file {path[:200]!r}")
        try:
            return found.read_bytes()
        except OSError as error:
            raise BadInput(f"cannot read {found}: {error.strerror}") from None

    def member(self, job_id: str) -> "JobFolder":
        if not (re.fullmatch(layout.JOB_ID, job_id) and (path := self._place_of(job_id)).is_dir()):
            raise BadInput(f"{self.path} lacks its job {job_id[:60]}; download the whole pipeline")
        return JobFolder(path, self._home_call)

    def _place_of(self, child_id: str) -> Path:
        """A download holds its pipeline's jobs, and a home has them side by side."""
        inside = self.path / child_id
        return inside if inside.is_dir() else self.path.parent / child_id

    def _moved_here(self, job: jobs_pb2.Job) -> jobs_pb2.Job:
        for each in (job, *job.jobs):
            move_paths(each, str(self.path if each is job else self._place_of(each.id)))
        return job

    def _guess(self) -> jobs_pb2.Job:
        """What the files show, where the job has not ended or its release wrote no status."""
        spec, rows = spec_of(self), MetricsFile(self.path).newest(1)
        job = jobs_pb2.Job(id=self.id, name=spec.name, kind=spec.kind, env=spec.env_id)
        job.MergeFrom(
            jobs_pb2.Job(tags=spec.tags, games=spec.game_ids, method=getattr(spec, "method", None))
        )
        job.state, job.folder = "unknown", str(self.path)
        for row in rows:
            job.MergeFrom(jobs_pb2.Job(steps=int(row["steps"]), mean_return=row.get("mean_return")))
            job.MergeFrom(jobs_pb2.Job(budget=spec.budget, **game_returns_in(row)))
        if summary := read_if_there(self, layout.SUMMARY_NAME):
            job.scores.extend(jobs_pb2.Score(**asdict(s)) for s in Summary.loads(summary).scores)
        if comparison := read_if_there(self, layout.COMPARISON_NAME):
            job.comparison = comparison.decode()
        if trials := read_if_there(self, layout.TRIALS_NAME):
            job.trials = trials.decode()
        levels = (path.name for path in self.path.glob(f"{layout.LEVELS_FOLDER}/*"))
        for level in sorted(int(name) for name in levels if name.isdecimal()):
            job.experts.append(self._guess_expert(level))
        job.levels = len(job.experts)
        for spec_file in sorted(self.path.glob(f"j*/{layout.SPEC_NAME}")):
            job.jobs.append(JobFolder(spec_file.parent)._guess())
        return job

    def _guess_expert(self, level: int) -> jobs_pb2.Expert:
        # Only the store knows whether its policy was proven.
        expert = jobs_pb2.Expert(level=level, state="unknown")
        with suppress(BadInput, TaskError):
            solution = Solution.loads(
                self.read(layout.task_folder_name(level) + layout.SOLUTION_NAME)
            )
            expert.steps, expert.best_return = solution.steps, solution.raw_return
        return expert


def job_or_folder(job: PathLike, find: Callable[[str], JobHandle]) -> JobHandle:
    """A job's folder comes before a job of that name, and an id before a download of that name."""
    if not is_id(name := os.fspath(job)) and os.path.isfile(user_path(name) / layout.SPEC_NAME):  # noqa: PTH113
        return JobFolder(name)
    try:
        return find(name)
    except UnknownJob:
        if os.path.isdir(user_path(name)) or "/" in name:  # noqa: PTH112
            return JobFolder(name)
        raise
