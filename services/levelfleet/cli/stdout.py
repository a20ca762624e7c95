"""Keeps stdout for a command's result, whatever envs, plug-ins and their programs print."""

import io
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TextIO

_results: TextIO | None = None


def tell(text: object = "") -> None:
    """Prints a line of the result."""
    print(text, file=_results, flush=True)


def with_own_stdout(command: Callable[..., Any]) -> Callable[..., Any]:
    """It is never given back, since C buffers and exit handlers print after the command."""

    @wraps(command)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        global _results
        _results = stdout = sys.stdout
        if stdout is sys.__stdout__ and isinstance(stdout, io.TextIOWrapper) and sys.stderr:
            # A job's name may not fit the locale.
            _results = os.fdopen(os.dup(1), "w", 1, stdout.encoding, "backslashreplace")
            os.dup2(2, 1)
        sys.stdout = sys.stderr
        return command(*arguments, **options)

    return wrapped
