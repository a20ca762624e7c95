"""Errors whose messages are written for users, and shown without a traceback."""

from typing import Any


class LevelfleetError(Exception):
    """The base of every error that Levelfleet raises on purpose."""


class BadInput(LevelfleetError, ValueError):
    """The request itself is wrong, so repeating it cannot help."""


class SpecError(BadInput):
    """A job spec was refused. The message names the field."""


class ClusterError(LevelfleetError):
    """The cluster could not be started or reached, or could not do what was asked."""


class JobFailed(LevelfleetError):
    """A job that was waited for failed or was cancelled. `status` is its last `JobStatus`."""

    def __init__(self, message: str, status: Any = None) -> None:
        super().__init__(message)
        self.status = status


class TaskError(LevelfleetError):
    """A task cannot go on, and another attempt would end the same way."""


class Interrupted(Exception):
    """Unwinds a task that was told to stop."""


def cause_of(error: BaseException) -> str:
    """For users. An error that was not foreseen says little without its type."""
    is_foreseen = isinstance(error, LevelfleetError | OSError)
    return str(error) if is_foreseen else f"{type(error).__name__}: {error}"
