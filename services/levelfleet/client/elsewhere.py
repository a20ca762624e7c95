"""The jobs of a home that another host owns, read from their folders and its bulletin."""

import math
import re
from contextlib import suppress

from levelfleet.client.job_folder import JobFolder
from levelfleet.coordinator.bulletin import LOG_LINES, read_bulletin
from levelfleet.core.errors import BadInput
from levelfleet.core.layout import JOB_ID, SPEC_NAME, STATUS_NAME
from levelfleet.core.naming import unknown_job
from levelfleet.jobs.status import LogLine
from levelfleet.store.claims import Owner
from levelfleet.store.home import Home
from levelfleet.store.jobs import ENDED
from levelfleet.transport.status import move_paths
from levelfleet.transport.v1 import jobs_pb2


class JobElsewhere(JobFolder):
    def __init__(self, home: Home, job_id: str) -> None:
        folder = home.path / "jobs" / job_id
        if not (re.fullmatch(JOB_ID, job_id) and (folder / SPEC_NAME).is_file()):
            raise unknown_job(job_id)
        super().__init__(folder)
        self._home = home

    def describe(self, owner: Owner, told: jobs_pb2.Job | None) -> jobs_pb2.Job:
        """`told` is what the bulletin has of it. A job that has ended has it all in its folder."""
        has_ended = (self.path / STATUS_NAME).exists()
        job = self._moved_here(told) if told and not has_ended else self._message()
        if job.state not in ENDED:
            job.host = str(owner)
            if self._home.claims.is_silent(owner):
                job.waiting = f"{owner.host} has gone silent; the next run in this home goes on"
                for field in ("workers", "steps_per_second", "seconds_left"):
                    job.ClearField(field)
        return job


def describe_elsewhere(home: Home, owner: Owner, job_id: str) -> jobs_pb2.Job:
    told = read_bulletin(home)[0].get(job_id)
    return JobElsewhere(home, job_id).describe(owner, told)


def jobs_elsewhere(home: Home, owner: Owner) -> list[jobs_pb2.Job]:
    told, jobs = read_bulletin(home)[0], []
    for job_id in (path.name for path in sorted(home.path.glob("jobs/j*"))):
        if (job := told.get(job_id)) and job.state in ENDED:  # which spares a look at its folder
            move_paths(job, f"{home.path}/jobs/{job_id}")
            jobs.append(job)
            continue
        with suppress(BadInput):  # it is being made or deleted
            jobs.append(JobElsewhere(home, job_id).describe(owner, job))
    return sorted(jobs, key=lambda job: job.submitted_at or math.inf)


def log_elsewhere(home: Home, job_id: str, after: int) -> tuple[bool, list[LogLine]]:
    """Whether it has ended, and those of the home's newest lines that are its or its jobs'."""
    JobElsewhere(home, job_id)  # refuses an unknown id
    (told, rows), lines = read_bulletin(home), []
    for row in rows:
        if row["number"] > after and job_id in (row["job_id"], row["pipeline_id"]):
            name = "" if row["job_id"] == job_id else f"{row['name']}: "
            lines.append(
                LogLine(row["number"], row["time"], row["severity"], name + row["message"])
            )
    return job_id in told and told[job_id].state in ENDED, lines


def log_gap(home: Home) -> str | None:
    """What `log_elsewhere` leaves out."""
    if (owner := home.foreign_owner()) and len(read_bulletin(home)[1]) >= LOG_LINES:
        return f"while {owner} has this home, other hosts see only its last {LOG_LINES} log lines"
    return None
