"""Runs programs, restarts those that die, and leaves none behind. Linux only, as Procgen is."""

import ctypes
import logging
import os
import secrets
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import psutil

from levelfleet.core.errors import ClusterError, Interrupted
from levelfleet.core.settings import Settings

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_OWNER_VARIABLE = "LEVELFLEET_PROGRAM"
_POLL_SECONDS = 0.25
_START_POLL_SECONDS = 0.05
# Each container has a supervisor, so those that only watch look less often.
_WATCH_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 5.0
# A program that dies this often in a row, each time this soon, is broken rather than unlucky.
_MAX_EARLY_DEATHS = 12
_EARLY_SECONDS = 3.0

_libc = ctypes.CDLL(None)  # macOS has no prctl, and `doctor` imports this module there too
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Program:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)
    is_ready: Callable[[], bool]
    can_start: Callable[[], bool] = lambda: True
    """Whether what it needs from other machines is there."""
    needs: str | None = None
    """A program with which this one must be restarted."""
    vital_parts: Sequence[str] = ()
    """Names of descendants without which it is as good as dead."""
    stop_seconds: float = 0.0
    """How long it gets to act on SIGTERM. With none, it has nothing to save."""


class _Process:
    """A running program and all that it has started."""

    def __init__(self, program: Program, folder: Path, logs: Path | None) -> None:
        self.program, self._mark = program, secrets.token_hex(8)
        self._vital: list[psutil.Process] = []
        self.started_at = time.monotonic()
        self.ready_at: float | None = None
        with (logs / f"{program.name}.log").open("ab") if logs else nullcontext() as log:
            self.popen = subprocess.Popen(
                program.command,
                env={**program.environment, _OWNER_VARIABLE: self._mark},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # the terminal's Ctrl-C is for the supervisor alone
                preexec_fn=lambda: _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )

    def is_ready(self) -> bool:
        if self.ready_at is None and self.program.is_ready():
            self._vital = [p for p in self._family() if _name(p) in self.program.vital_parts]
            if len(self._vital) >= len(self.program.vital_parts):
                self.ready_at = time.monotonic()
        return self.ready_at is not None

    @property
    def is_young(self) -> bool:
        return self.ready_at is None or time.monotonic() - self.ready_at < _EARLY_SECONDS

    def is_alive(self) -> bool:
        return self.popen.poll() is None and all(map(_is_running, self._vital))

    def stop(self, gently: bool) -> None:
        family = self._family()
        if gently and self.program.stop_seconds:
            self.popen.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.popen.wait(self.program.stop_seconds)
        self.popen.kill()
        self.popen.wait()
        _kill(family + self._family())

    def _family(self) -> list[psutil.Process]:
        """Its descendants. Orphans become the supervisor's children, known by mark or session."""
        family = []
        for child in psutil.Process().children():
            with suppress(psutil.Error, ProcessLookupError):
                in_session = os.getsid(child.pid) == self.popen.pid
                if in_session or child.environ().get(_OWNER_VARIABLE) == self._mark:
                    family += [child, *child.children(recursive=True)]
        return [process for process in family if process.pid != self.popen.pid]


class Supervisor:
    """Takes over this process's signals and orphans, so it must be the main thread's whole job."""

    def __init__(
        self,
        programs: Sequence[Program],
        folder: Path,
        logs: Path | None,
        parent: int | None = None,
    ) -> None:
        """Without `logs`, programs share our output. With `parent`, all ends when that does."""
        self._programs, self._folder, self._logs = programs, folder, logs
        self._start_timeout, self._parent = Settings.from_environment().start_timeout, parent
        self._running: dict[str, _Process] = {}
        self._early_deaths: Counter[str] = Counter()
        self._signals = 0

    def run(
        self,
        on_ready: Callable[[], None] = lambda: None,
        restart: bool = True,
        while_running: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns after SIGINT, SIGTERM or SIGHUP. Without `restart`, any death is an error."""
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
        handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        for number, handler in handlers.items():
            if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                signal.signal(number, self._on_signal)
        try:
            self._start_missing()
            on_ready()
            self._keep_running(restart, while_running)
        except Interrupted:
            pass
        except ClusterError:
            if not self._signals:
                raise
        finally:
            for program in reversed(self._programs):
                if process := self._running.pop(program.name, None):
                    process.stop(gently=process.ready_at is not None)
            while descendants := psutil.Process().children(recursive=True):
                _kill(descendants)
                self._reap()
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _keep_running(self, restart: bool, while_running: Callable[[], None]) -> None:
        backoff = 0.0
        while True:
            self._sleep(_POLL_SECONDS + backoff if restart else _WATCH_SECONDS)
            for program in self._programs:
                if self._early_deaths[program.name] >= _MAX_EARLY_DEATHS:
                    raise ClusterError(f"{program.name} keeps dying{self._last_words(program)}")
            try:
                for name in [name for name, p in self._running.items() if not p.is_alive()]:
                    if not restart:
                        raise ClusterError(f"{name} died")
                    _log.warning("%s died; restarting it", name)
                    if process := self._running.get(name):
                        deaths = self._early_deaths[name] + 1 if process.is_young else 0
                        self._early_deaths[name] = deaths
                    self._discard(name)
                self._start_missing()
                while_running()
                backoff = 0.0
            except ClusterError as error:
                if not restart:
                    raise
                _log.warning("%s", error)
                backoff = min(2 * backoff + 0.25, _MAX_BACKOFF_SECONDS)

    def _start_missing(self) -> None:
        for program in (p for p in self._programs if p.name not in self._running):
            waiting_since = time.monotonic()
            while not program.can_start():
                self._sleep(0.5)
                if time.monotonic() - waiting_since > self._start_timeout:
                    raise ClusterError(f"{program.name} cannot reach the rest of the cluster")
            process = self._running[program.name] = _Process(program, self._folder, self._logs)
            while not process.is_ready():
                self._sleep(_START_POLL_SECONDS)
                late = time.monotonic() - process.started_at > self._start_timeout
                needed = self._running.get(program.needs or program.name)
                if late or not process.is_alive() or not (needed and needed.is_alive()):
                    self._discard(program.name)
                    how = f"was not ready after {self._start_timeout:.0f} s" if late else "failed"
                    raise ClusterError(f"{program.name} {how} at start{self._last_words(program)}")

    def _discard(self, name: str) -> None:
        for program in self._programs:
            if program.needs == name:
                self._discard(program.name)
        if process := self._running.pop(name, None):
            process.stop(gently=False)

    def _last_words(self, program: Program) -> str:
        if not self._logs:
            return ""
        log = self._logs / f"{program.name}.log"
        lines = log.read_bytes()[-4000:].decode(errors="replace").strip().splitlines()
        return f": {lines[-1] if lines else 'it printed nothing'} (see {log})"

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)
        self._reap()
        if self._signals or (self._parent and os.getppid() != self._parent):
            raise Interrupted

    def _reap(self) -> None:
        ours = {process.popen.pid: process.popen for process in self._running.values()}
        with suppress(ChildProcessError):
            while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if dead.si_pid in ours:
                    ours[dead.si_pid].wait()
                else:
                    os.waitpid(dead.si_pid, 0)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals += 1
        if number == signal.SIGINT and self._signals > 1:  # a second Ctrl-C skips the checkpoint
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    child.kill()


def _name(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return process.name()
    return ""


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
