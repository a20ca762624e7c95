"""What a task tells the coordinator."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    steps: int
    mean_return: float | None
    """Of the last 100 episodes, with raw rewards."""
    steps_per_second: float
    rows: list[dict[str, float]]
    """A row of metrics for each update since the last report."""


@dataclass(frozen=True)
class Ending:
    """How an attempt ended: finished, stopped, failed (worth another try) or hopeless."""

    outcome: str
    error: str = ""
    solved: bool = False
    greedy_return: float | None = None
