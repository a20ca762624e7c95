"""Jobs as clients and pages see them."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from levelfleet.core.formats.metrics import NORMALISED_RETURN, Row, returns_by_game
from levelfleet.core.formats.trials import Trial, best_of
from levelfleet.exporting.results import Comparison, Score
from levelfleet.spec.base import JobSpec, job_kind
from levelfleet.spec.registry import names

DETAILS = ("experts", "results", "scores", "comparison", "changes", "jobs", "trials")
"""What a list of jobs leaves out."""

_OF_ITS_ORIGIN = ("forked_from", "imported_from", "untrusted")
_KEYS_OF_SOME_KINDS = {
    "policy", "scores", "levels", "levels_done", "levels_solved", "experts", "results", "replays",
    "comparison", "jobs", "trials", "best_spec",
}  # fmt: skip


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
    env: str = ""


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
class Pruned:
    """What pruning does to a job. `protos/levelfleet/v1/jobs.proto` describes each field."""

    id: str
    name: str
    state: str
    checkpoints: int
    freed_bytes: int
    ends_resuming: bool
    can_resume: bool
    lost_steps: list[int]
    kept_steps: list[int]
    skipped: str | None
    removed: bool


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
    host: str | None = None
    game_returns: dict[str, float] = field(default_factory=dict)
    normalised_return: float | None = None
    forked_from: str | None = None
    imported_from: str | None = None
    untrusted: bool | None = None
    tags: list[str] = field(default_factory=list)
    method: str | None = None
    games: list[str] = field(default_factory=list)
    seconds_run: float = 0.0
    trials: list[Trial] = field(default_factory=list)
    best_spec: str | None = None

    @property
    def best_trial(self) -> Trial | None:
        return best_of(self.trials)

    @property
    def done(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled")

    @property
    def progress_unit(self) -> str:
        return self._spec_class.progress_unit

    @property
    def share_done(self) -> float:
        by_steps = self.progress_unit == "steps" and self.budget
        return self.steps / self.budget if by_steps else self.tasks_done / (self.tasks or 1)

    @property
    def _spec_class(self) -> type[JobSpec]:
        """A client need not have the plug-in of a job's kind."""
        return job_kind(self.kind) if self.kind in names("job_kinds", self.kind) else JobSpec

    def to_dict(self, without: Iterable[str] = ()) -> dict[str, Any]:
        """The document that `--json` prints."""
        document = dict(vars(self), workers=[asdict(worker) for worker in self.workers])
        document["experts"] = [
            {"return" if name == "greedy_return" else name: v for name, v in vars(expert).items()}
            for expert in self.experts
        ]
        document["results"] = [dict(vars(result)) for result in self.results]
        document["scores"] = [asdict(score) for score in self.scores]
        document["comparison"] = asdict(self.comparison) if self.comparison else None
        best = self.best_trial
        document["trials"] = [
            asdict(t) | {"score": t.score, "best": t is best} for t in self.trials
        ]
        document["jobs"] = [child.to_dict() for child in self.jobs]
        unused = _KEYS_OF_SOME_KINDS - set(self._spec_class.status_keys)
        unused |= {key for key in ("disk_bytes", "host") if document[key] is None}
        unused |= set() if self.game_returns else {"game_returns", "normalised_return"}
        unused |= {key for key in _OF_ITS_ORIGIN if document[key] is None}
        for key in (*unused, *without):
            document.pop(key, None)
        return document


def game_returns_in(row: Row) -> dict[str, Any]:
    """The fields of a status that a job on several games has in place of `mean_return`."""
    return {"game_returns": returns_by_game(row), "normalised_return": row.get(NORMALISED_RETURN)}
