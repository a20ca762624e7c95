"""A worker process, which steps some of an env's slots."""

import fcntl
import json
import os
import select
import signal
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name

import numpy as np

from levelfleet.code.running import running
from levelfleet.code.snapshot import Snapshot
from levelfleet.core.errors import TaskError
from levelfleet.envs.processes import groups
from levelfleet.spec.envs import resolve_env


def main(descriptor: int) -> None:
    _die_with_parent()
    os.set_inheritable(descriptor, False)  # or an env's own child would hide this one's death
    connection, server = Connection(descriptor), _Server()
    with suppress(EOFError, OSError):
        while True:
            message = connection.recv_bytes()
            try:
                answer = groups.DONE + server.handle(message[:1], message[1:])
            except TaskError as error:
                text = str(error) + (_where() if error.__cause__ else "")
                answer = groups.TASK_ERROR + text.encode(errors="replace")
            except Exception as error:
                text = f"{type(error).__name__}: {error}{_where()}"
                answer = groups.FAILED + text.encode(errors="replace")
            connection.send_bytes(answer)
    if server.group:
        server.group.close()
    server.code.close()


def _where() -> str:
    return f"\nIn an env process: {traceback.format_exc()}"


def _die_with_parent() -> None:
    """The kernel kills this process once its standard input closes, even if an env hangs in C.

    PR_SET_PDEATHSIG would do so as soon as the thread that started it ends.
    """
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())  # with the programs that its envs start
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        raise SystemExit


class _Server:
    def __init__(self) -> None:
        self.group: groups.SlotGroup | None = None
        self.code = ExitStack()

    def handle(self, request: bytes, body: bytes) -> bytes:
        if request == groups.CODE:
            self.code.enter_context(running(Snapshot.loads(body) if body else None))
            return b""
        if request == groups.OPEN:
            self._open(**json.loads(body))
            return b""
        assert self.group
        if request == groups.RESET:
            slots, seeds = np.frombuffer(body, np.int64).reshape(-1, 2).T.tolist()
            return self.group.reset(slots, seeds).tobytes()
        actions = np.frombuffer(body, groups.action_dtype(self._spaces))
        raw = self.group.step(actions.reshape(len(self._rows), *self._spaces.action_row))
        for name in self._rows.dtype.names or ():
            self._rows[name] = 0 if (column := getattr(raw, name)) is None else column
        return self._rows.tobytes()

    def _open(self, kind: str, spec: dict[str, object], origin: str, seeds: list[int]) -> None:
        make, env = resolve_name(kind), resolve_env(spec)
        if make.origin(env) != origin:
            raise LookupError("it is registered differently there")
        self.group, self._spaces = make(env, seeds), env.spaces
        self._rows = np.zeros(len(seeds), groups.step_dtype(env))
