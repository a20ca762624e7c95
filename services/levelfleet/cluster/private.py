"""A cluster that belongs to the calling process, and ends with it.

Its supervisor is a fresh interpreter. So it does not matter which threads, gRPC channels or Procgen
envs the caller has, nor whether the caller is a notebook or a script without a main guard.
"""

import json
import logging
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict

from levelfleet.cluster.launch import run_cluster
from levelfleet.core.errors import BadInput, ClusterError, LevelfleetError
from levelfleet.store.home import ClusterInfo, Home

# With -m, a file of the user's such as random.py could shadow a module.
_ENTRY = "import sys; sys.path.pop(0); from levelfleet.cluster.private import main; main()"


class PrivateCluster:
    def __init__(self, home: Home, **options: object) -> None:
        """`options` are passed to `run_cluster`, through a pipe as they may hold a password."""
        self._process = subprocess.Popen(
            [sys.executable, "-c", _ENTRY, str(home.path), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        try:
            with self._process.stdin, self._process.stdout:
                print(json.dumps(options), file=self._process.stdin, flush=True)
                reply = json.loads(self._process.stdout.readline() or "{}")
            if "info" not in reply:
                kind = BadInput if reply.get("bad_input") else ClusterError
                raise kind(reply.get("error", "the cluster's supervisor died at start"))
        except BaseException:
            self.stop()
            raise
        self.info = ClusterInfo(**reply["info"])

    def is_running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        """Running jobs save a checkpoint, and go on when this home next has a cluster."""
        self._process.terminate()
        self._process.wait()


def _reply(**fields: object) -> None:
    with suppress(BrokenPipeError):
        os.write(1, json.dumps(fields).encode() + b"\n")


def main() -> None:
    logging.basicConfig(format="levelfleet: %(message)s")
    started = False

    def on_ready(info: ClusterInfo) -> None:
        nonlocal started
        started = True
        _reply(info=asdict(info))

    try:
        options = json.loads(sys.stdin.readline())
        run_cluster(Home(sys.argv[1]), on_ready, parent=int(sys.argv[2]), **options)
    except LevelfleetError as error:
        if started:
            logging.error("%s", error)
        _reply(error=str(error), bad_input=isinstance(error, BadInput))
