"""What a task tells the coordinator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from levelfleet.core.episodes import EpisodeResult


@dataclass(frozen=True)
class Progress:
    steps: int
    mean_return: float | None
    """Of the last 100 episodes, with raw rewards."""
    steps_per_second: float
    rows: list[dict[str, float]]
    """A row of metrics for each update since the last report."""
    cpu_seconds: float = 0.0


@dataclass(frozen=True)
class Ending:
    outcome: str
    """finished; paused at the end of its slice; advanced to `stage`; stopped when told to;
    failed, which is worth another try; or hopeless."""
    error: str = ""
    solved: bool = False
    greedy_return: float | None = None
    stage: str = ""
    reason: str = ""
    """Why it finished short of its aim, for users."""
    cap: str = ""
    """The field of the spec that stopped it, if raising that would let it go on."""
    best_return: float | None = None
    robustness: float | None = None
    cpu_seconds: float | None = None
    episodes: Sequence[EpisodeResult] = ()
    """Those of a task that plays."""
    place: str = ""
    """The line of users' code at which it failed, if it was there."""

    @classmethod
    def at_cap(cls, field: str, explanation: str) -> "Ending":
        return cls("finished", reason=f"{field}: {explanation}", cap=field)


class TaskFiles(NamedTuple):
    """Empty ones are left as they are."""

    checkpoint: bytes = b""
    policy: bytes = b""
    solution: bytes = b""
    output: bytes = b""
    """What a planned task makes. Its plan says where that goes."""
    experience: bytes = b""
    """One of the files of an agent's experience. They follow their checkpoint."""
    experience_number: int = 0


FILE_NAMES = ("checkpoint", "policy", "solution", "output", "experience")


class Records(Protocol):
    """A task's folder and log, as its worker sees them."""

    def checkpoint_steps(self) -> Sequence[int]:
        """The steps of the stored checkpoints, newest first."""

    def read_checkpoint(self, steps: int) -> bytes: ...

    def initial_policy(self) -> bytes | None: ...

    def read_file(self, path: str) -> bytes:
        """From the job's folder."""

    def begin(self, steps: int, versions: dict[str, str]) -> None:
        """Training goes on from `steps`; whatever was recorded beyond that is void."""

    def save(self, steps: int, files: TaskFiles) -> None: ...

    def report(self, progress: Progress) -> None: ...

    def log(self, severity: str, message: str) -> None: ...
