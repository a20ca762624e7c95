"""A job's status as a message, which is also how `status.json` holds it."""

import json
from types import SimpleNamespace
from typing import Any

from google.protobuf import json_format

from levelfleet.core.errors import BadInput
from levelfleet.core.formats.trials import load_trials
from levelfleet.exporting.results import Comparison, Score
from levelfleet.jobs.status import Expert, JobStatus, LevelResult, Worker
from levelfleet.transport.messages import from_message, values_for
from levelfleet.transport.v1 import jobs_pb2

_FORMAT_VERSION = 1


def job_status(sent: Any) -> JobStatus:
    """A list has thousands, so this reads no empty field, and skips a frozen class's slow init."""
    message = SimpleNamespace(**values_for(JobStatus, sent))
    vars(status := object.__new__(JobStatus)).update(
        vars(message),
        budget=int(message.budget),
        warnings=list(message.warnings),
        tags=list(message.tags),
        games=list(message.games),
        changes=list(message.changes),
        workers=[from_message(Worker, worker) for worker in message.workers],
        experts=[from_message(Expert, expert) for expert in message.experts],
        results=[
            from_message(LevelResult, r, returns=list(r.returns), env=r.env or message.env)
            for r in message.results
        ],
        game_returns=dict(sorted(dict(message.game_returns).items())),
        scores=[from_message(Score, score) for score in message.scores],
        comparison=Comparison.loads(message.comparison) if message.comparison else None,
        trials=load_trials(message.trials) if message.trials else [],
        jobs=[job_status(child) for child in message.jobs],
    )
    return status


def move_paths(job: jobs_pb2.Job, folder: str) -> None:
    """A stored status has the paths of the home that wrote it."""
    was = job.folder
    for message in (job, *job.experts):
        for field, value in message.ListFields():
            if field.name in ("folder", "policy", "replays", "solution", "best_spec"):
                setattr(message, field.name, f"{folder}{value.removeprefix(was)}")


def dump_status(message: jobs_pb2.Job) -> bytes:
    job = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return json.dumps({"format_version": _FORMAT_VERSION, "job": job}).encode() + b"\n"


def load_status(data: bytes) -> jobs_pb2.Job:
    if (document := json.loads(data))["format_version"] > _FORMAT_VERSION:
        raise BadInput("its status is from a newer release; upgrade Levelfleet")
    try:
        return json_format.ParseDict(document["job"], jobs_pb2.Job(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise BadInput(str(error)) from None
