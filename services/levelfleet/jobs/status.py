"""Jobs as clients and pages see them, and the `status.json` of one that has ended."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from google.protobuf import json_format

from levelfleet.core.errors import BadInput
from levelfleet.core.formats.results import Comparison, Score
from levelfleet.transport.messages import from_message
from levelfleet.transport.v1 import jobs_pb2

_FORMAT_VERSION = 1
DETAILS = ("experts", "results", "scores", "comparison", "changes", "jobs")
"""What a list of jobs leaves out."""
_KEYS_BY_KIND = {
    "train": ("policy", "scores"),
    "experts": ("levels", "levels_done", "levels_solved", "experts"),
    "evaluate": ("results", "scores"),
    "replays": ("replays", "results", "scores"),
    "compare": ("comparison",),
    "pipeline": ("jobs",),
}


@dataclass(frozen=True)
class Worker:
    role: str
    host: str
    pid: int
    name: str
    device: str = ""
    """cpu or cuda:N. Empty while it gets ready on a GPU."""


@dataclass(frozen=True)
class Expert:
    level: int
    state: str
    solved: bool
    greedy_return: float | None
    """The raw return of one greedy episode; `return` in JSON."""
    policy: str | None
    steps: int
    error: str | None
    cpu_seconds: float
    reason: str | None
    solution: str | None
    best_return: float | None
    robustness: float | None
    stage: str


@dataclass(frozen=True)
class LevelResult:
    level: int
    returns: list[float]
    expert: int | None
    held_out: bool


@dataclass(frozen=True)
class LogLine:
    number: int
    time: float
    severity: str
    message: str


@dataclass(frozen=True)
class Phase:
    side: str
    name: str
    microseconds_per_step: float
    share: float


@dataclass(frozen=True)
class Profile:
    """Where a job's time goes. `protos/levelfleet/v1/jobs.proto` describes each field."""

    updates: int
    steps_per_second: float
    bottleneck: str
    advice: str
    phases: list[Phase]


@dataclass(frozen=True)
class JobStatus:
    """A job at one moment. `protos/levelfleet/v1/jobs.proto` describes each field."""

    id: str
    name: str
    kind: str
    state: str
    env: str
    priority: int
    steps: int
    checkpoint_steps: int
    budget: int
    steps_per_second: float
    mean_return: float | None
    seconds_left: float | None
    policy_lag: float | None
    error: str | None
    waiting: str | None
    warnings: list[str]
    workers: list[Worker]
    folder: str
    policy: str | None
    levels: int
    levels_done: int
    levels_solved: int
    experts: list[Expert]
    submitted_at: float
    started_at: float | None
    finished_at: float | None
    tasks: int
    tasks_done: int
    pipeline: str | None
    replays: str | None
    results: list[LevelResult]
    scores: list[Score]
    comparison: Comparison | None
    jobs: list["JobStatus"]
    disk_bytes: int | None = None
    changes: list[str] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled")

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        document = dict(vars(self), workers=[asdict(worker) for worker in self.workers])
        document["experts"] = [
            {"return" if name == "greedy_return" else name: v for name, v in vars(expert).items()}
            for expert in self.experts
        ]
        document["results"] = [dict(vars(result)) for result in self.results]
        document["scores"] = [asdict(score) for score in self.scores]
        document["comparison"] = asdict(self.comparison) if self.comparison else None
        document["jobs"] = [member.to_dict() for member in self.jobs]
        unused = {key for keys in _KEYS_BY_KIND.values() for key in keys}
        unused -= set(_KEYS_BY_KIND.get(self.kind, unused))
        unused |= {"disk_bytes"} if self.disk_bytes is None else set()
        return {key: value for key, value in document.items() if key not in unused}


def job_status(message: Any) -> JobStatus:
    return from_message(
        JobStatus,
        message,
        budget=int(message.budget),
        warnings=list(message.warnings),
        changes=list(message.changes),
        workers=[from_message(Worker, worker) for worker in message.workers],
        experts=[from_message(Expert, expert) for expert in message.experts],
        results=[from_message(LevelResult, r, returns=list(r.returns)) for r in message.results],
        scores=[from_message(Score, score) for score in message.scores],
        comparison=Comparison.loads(message.comparison) if message.comparison else None,
        jobs=[job_status(member) for member in message.jobs],
    )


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
