"""The script that Ray runs for each new worker. It asks the node's fork server to stand in.

It imports next to nothing, not even its own package, so that it takes milliseconds.
"""

import json
import os
import socket
import sys
from contextlib import suppress

SOCKET_VARIABLE = "LEVELFLEET_FORK_SERVER"
WORKER_MODULE = "ray._private.workers.default_worker"


def _is_forked(arguments: list[str]) -> bool:
    # A runtime env may need other packages than those that the server has imported.
    options = dict(argument.partition("=")[::2] for argument in arguments)
    if options.get("--runtime-env-hash", "0") != "0":
        return False
    request = json.dumps({"arguments": arguments, "environment": dict(os.environ)})
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ[SOCKET_VARIABLE])
        server.sendall(request.encode() + b"\n")
        return bool(server.recv(1))
    return False


if __name__ == "__main__" and not _is_forked(sys.argv[1:]):
    os.execv(sys.executable, [sys.executable, "-m", WORKER_MODULE, *sys.argv[1:]])
