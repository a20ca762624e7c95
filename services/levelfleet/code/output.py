"""Turns what users' code prints into lines of a job's log."""

import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import groupby
from typing import Any, TextIO

from levelfleet.code.running import as_written

_BURST, _LINES_A_SECOND = 1000, 2.0
_LONGEST_LINE = 2000
_NOTICE_SECONDS = 30.0
_WARNING = re.compile(r"\S.*:\d+: \w*Warning: |WARNING\b|\S+ \S+ WARNING ")


class Transcript:
    """A `print` at every step must not fill the store, so beyond a burst few lines are kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: list[str] = []
        self._unfinished, self._left_out = "", 0
        self._allowance, self._written_at = float(_BURST), time.monotonic()
        self._noticed_at = -_NOTICE_SECONDS

    def write(self, text: str) -> None:
        with self._lock:
            *lines, rest = (self._unfinished + text).split("\n")
            self._unfinished, now = rest[-_LONGEST_LINE:], time.monotonic()
            earned = (now - self._written_at) * _LINES_A_SECOND
            allowance, self._written_at = min(self._allowance + earned, _BURST), now
            kept = lines[: int(allowance)]
            self._allowance = allowance - len(kept)
            self._left_out += len(lines) - len(kept)
            self._lines += kept

    @contextmanager
    def listening(self) -> Iterator[None]:
        """To this process's `print` and warnings, which still reach the terminal."""
        show = warnings.showwarning

        def show_and_keep(message: Any, category: Any, path: str, line: int, *rest: Any) -> None:
            self.write(f"{path}:{line}: {category.__name__}: {message}\n")
            show(message, category, path, line, *rest)

        warnings.showwarning = show_and_keep  # type: ignore[assignment]
        try:
            with redirect_stdout(_Tee(sys.stdout, self)):
                yield
        finally:
            warnings.showwarning = show

    def take(self, is_last: bool = False) -> list[tuple[str, str]]:
        """Messages for the log, each with its severity."""
        with self._lock:
            lines, self._lines = self._lines, []
            if is_last:
                lines, self._unfinished = [*lines, self._unfinished], ""
            is_due = is_last or time.monotonic() - self._noticed_at > _NOTICE_SECONDS
            if self._left_out and is_due:
                lines.append(f"({self._left_out:,} lines came too fast, and are left out)")
                self._left_out, self._noticed_at = 0, time.monotonic()
        # A progress bar writes over itself.
        shown = (as_written(line.rstrip().rpartition("\r")[2][:_LONGEST_LINE]) for line in lines)
        runs = groupby(filter(None, shown), lambda line: bool(_WARNING.match(line)))
        return [("warning" if is_warning else "info", "\n".join(run)) for is_warning, run in runs]


class _Tee:
    def __init__(self, stream: TextIO, transcript: Transcript) -> None:
        self._stream, self._transcript = stream, transcript

    def write(self, text: str) -> int:
        self._transcript.write(text.encode(errors="backslashreplace").decode())
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
