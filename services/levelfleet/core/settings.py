"""Timers and limits of a cluster. `LEVELFLEET_<NAME>` in the environment overrides each."""

import math
import os
from dataclasses import dataclass, fields

from levelfleet.core.errors import BadInput


@dataclass(frozen=True)
class Settings:
    heartbeat: float = 2.0
    """Seconds between a worker's calls to the coordinator."""
    worker_timeout: float = 15.0
    """Seconds of silence after which a worker is replaced."""
    start_timeout: float = 180.0
    """Seconds that a cluster or a worker may take to start."""
    stop_timeout: float = 20.0
    """Seconds that a task may take to save a checkpoint once told to stop."""
    head_timeout: float = 15.0
    """Seconds without an answer from Ray's head after which the coordinator starts afresh."""
    owner_timeout: float = 60.0
    """Seconds of silence after which another host may take over a home."""
    stall_notice: float = 30.0
    """Seconds that a learner waits for actors before the job's status says so."""
    hang_timeout: float = 300.0
    """Seconds that an actor may take over one step of its envs before it is replaced."""
    reconnect_timeout: float = 120.0
    """Seconds that clients and workers keep trying to reach a coordinator that went away."""
    retry_delay: float = 1.0
    """Seconds before a failed task runs again, times the number of its failures."""
    first_slice: float = 4.0
    """CPU seconds of a level's first turn at searching. Each later one is twice as long."""
    max_failures: float = 5
    """Failures in a row, with no new step between them, that end a task."""

    @classmethod
    def from_environment(cls) -> "Settings":
        values = {}
        for field in fields(cls):
            variable = f"LEVELFLEET_{field.name.upper()}"
            if text := os.environ.get(variable):
                values[field.name] = _positive(variable, text)
        return cls(**values)


def _positive(variable: str, text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise BadInput(f"{variable} must be a positive number, not {text!r}")
