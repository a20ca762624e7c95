"""Errors whose messages are written for users, and shown without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

EXTRAS = {
    "cluster": (
        "aiohttp", "ale_py", "av", "elftools", "google_crc32c", "grpc_health", "gym3", "h5py",
        "jinja2", "matplotlib", "minari", "minigrid", "onnx", "onnxscript", "optuna", "pandas",
        "PIL", "procgen", "pyarrow", "pygame", "ray", "redis", "scipy", "sklearn", "tensorboard",
        "torch",
    ),
    "wandb": ("wandb",),
}  # fmt: skip
"""The modules that each extra of pyproject.toml brings."""


class LevelfleetError(Exception):
    """The base of every error that Levelfleet raises on purpose."""


class BadInput(LevelfleetError, ValueError):
    """The request itself is wrong, so repeating it cannot help."""


class SpecError(BadInput):
    """A job spec was refused. The message names the field."""


class UnknownJob(BadInput):
    """No job has that id or name."""


class ClusterError(LevelfleetError):
    """The cluster could not be started or reached, or could not do what was asked."""


class JobFailed(LevelfleetError):
    """A job that was waited for failed or was cancelled. `status` is its last `JobStatus`."""

    def __init__(self, message: str, status: Any = None) -> None:
        super().__init__(message)
        self.status = status


class TaskError(LevelfleetError):
    """A task cannot go on, and another attempt would end the same way."""


class MissingLibrary(LevelfleetError, ModuleNotFoundError):
    """This needs a library from one of Levelfleet's extras. The message names the extra."""


class Interrupted(Exception):
    """Unwinds a task that was told to stop."""


def cause_of(error: BaseException) -> str:
    """For users. An error that was not foreseen says little without its type."""
    is_foreseen = isinstance(error, LevelfleetError | OSError)
    return str(error) if is_foreseen else f"{type(error).__name__}: {error}"


def require(module: str) -> None:
    """Refuses before work begins that would need a module of an extra. Imports nothing."""
    with explain_missing_libraries():
        if not find_spec(module):
            raise ModuleNotFoundError(name=module)


@contextmanager
def explain_missing_libraries() -> Iterator[None]:
    """Turns a failed import into a `MissingLibrary`, if an extra brings that module."""
    try:
        yield
    except ModuleNotFoundError as error:
        if not (extra := next((e for e in EXTRAS if error.name in EXTRAS[e]), None)):
            raise
        where = " on x86-64 Linux with Python 3.10 to 3.12" if extra == "cluster" else ""
        raise MissingLibrary(
            f"this needs {error.name}, which is not installed; it comes with the extra '{extra}': "
            f"run pip install '.[{extra}]' in Levelfleet's checkout{where}",
            name=error.name,
        ) from None
