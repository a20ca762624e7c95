"""The program that runs a Ray node, in place of `ray start`.

It leaves out Ray's client server and log monitor, starts the dashboard only for its first visitor,
and has workers forked. Its argument is JSON: the options of Ray's `RayParams`, and `logs`,
which may give a folder to keep them in and the node's name there.
"""

import asyncio
import json
import logging
import os
import socket
import sys
from asyncio import StreamReader, StreamWriter
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from ray import _raylet
from ray._private import ray_constants, services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.services import start_ray_process

from levelfleet.cluster.ray_logs import claim_folder
from levelfleet.worker import fork_request, fork_server

_CHECK_SECONDS = 2.0
_CHUNK_BYTES = 256 * 1024
_DASHBOARD = ray_constants.PROCESS_TYPE_DASHBOARD
_AGENT_PORTS = (
    "dashboard_agent_listen_port", "metrics_agent_port", "metrics_export_port",
    "runtime_env_agent_port",
)  # fmt: skip

_log = logging.getLogger(__name__)


def _reserve_port(host: str) -> int:
    """For as long as this process lives, only a server that asks for it by number can have it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    port = holder.getsockname()[1]
    holder.detach()
    return port


class PromptNode(Node):
    """Its raylet knows the agents' ports in advance.

    Left to choose them, the agents hold the raylet up while they import, and end it after 15 s.
    """

    def __init__(self, options: dict[str, Any], head: bool = False) -> None:
        self._kept_logs = options.pop("logs")
        super().__init__(RayParams(**options), head=head)

    def _init_temp(self, *arguments: Any, **options: Any) -> None:
        """Ray has one folder for logs and sockets, so a link leads its logs elsewhere."""
        if self._kept_logs:
            parent, name = self._kept_logs
            link = Path(self._ray_params.temp_dir, self._session_name, "logs")
            try:
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(folder := claim_folder(Path(parent), name))
                _log.info("Ray's logs are in %s", folder)
            except OSError as error:
                _log.warning("cannot keep Ray's logs in %s: %s", parent, error.strerror)
        super()._init_temp(*arguments, **options)

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        params = self._ray_params
        params.update(**{name: _reserve_port(self.node_ip_address) for name in _AGENT_PORTS})
        raylet: Any = _raylet  # its stub file lacks these names
        # This one it reads only from a file.
        name, port = raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME, params.dashboard_agent_listen_port
        raylet.persist_port(self.get_session_dir_path(), self.node_id, name, port)
        super().start_raylet(*arguments, **options)


class Head(PromptNode):
    """The dashboard's dozen processes take seconds and 0.4 GB, and most runs never open it."""

    def start_api_server(self, **options: Any) -> None:
        """Ray calls this as the head starts. It only chooses the dashboard's own port."""
        params = self._ray_params
        host, params.dashboard_port = params.dashboard_host, _reserve_port(params.dashboard_host)
        self._dashboard = self.node_ip_address if host == "0.0.0.0" else host, params.dashboard_port
        # Each node's agent would log an error every second until it knows this.
        self.get_gcs_client().internal_kv_put(
            ray_constants.DASHBOARD_ADDRESS.encode(),
            "{}:{}".format(*self._dashboard).encode(),
            True,
            ray_constants.KV_NAMESPACE_DASHBOARD,
        )

    def open_dashboard(self) -> tuple[str, int]:
        """Where it listens. It ends with the thread that first calls this."""
        if not any(kind == _DASHBOARD for kind, _ in self.live_processes()):
            self.all_processes.pop(_DASHBOARD, None)
            # Ray takes this key as the sign that the dashboard is ready.
            self.get_gcs_client().internal_kv_del(
                ray_constants.DASHBOARD_ADDRESS.encode(),
                False,
                ray_constants.KV_NAMESPACE_DASHBOARD,
            )
            with mock.patch.object(services, "start_ray_process", _start_our_dashboard):
                super().start_api_server(include_dashboard=True, raise_on_failure=True)
        return self._dashboard


def _start_our_dashboard(command: list[str], *arguments: Any, **options: Any) -> Any:
    script = next(n for n, word in enumerate(command) if word.endswith("dashboard.py"))
    ours = [sys.executable, "-m", "levelfleet.cluster.dashboard", *command[script + 1 :]]
    return start_ray_process(ours, *arguments, **options)


async def _relay(head: Head, reader: StreamReader, writer: StreamWriter) -> None:
    """Passes a visitor's connection on to the dashboard."""
    with closing(writer), suppress(ConnectionError):
        if not (opening := await reader.read(_CHUNK_BYTES)):  # it only probed the port
            return
        try:
            inner_reader, inner_writer = await asyncio.open_connection(*head.open_dashboard())
        except Exception:
            return _log.exception("cannot pass a connection on")
        with closing(inner_writer):
            inner_writer.write(opening)
            sending = asyncio.create_task(_copy(reader, inner_writer))
            await _copy(inner_reader, writer)
            sending.cancel()


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
    with suppress(OSError):
        writer.write_eof()


async def _watch(node: Node, dashboard: socket.socket | None) -> None:
    """Returns once a part that jobs need has died."""
    if dashboard:
        await asyncio.start_server(partial(_relay, node), sock=dashboard)
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        for kind, process in node.dead_processes():
            if kind != _DASHBOARD:  # its next visitor starts another
                return _log.error("Ray's %s ended with status %s", kind, process.returncode)


def main(options: dict[str, Any]) -> None:
    if options["resources"]:  # it hosts workers
        fork_server.start()
        options["worker_path"] = fork_request.__file__
    if head := options.get("gcs_address"):
        options["gcs_address"] = services.canonicalize_bootstrap_address(head)
        node, dashboard = PromptNode(options), None
    else:
        dashboard = socket.create_server((options["dashboard_host"], options["dashboard_port"]))
        node = Head(options, head=True)
    asyncio.run(_watch(node, dashboard))
    node.kill_all_processes(check_alive=False, allow_graceful=False)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _log.setLevel(logging.INFO)
    main(json.loads(sys.argv[1]))
    os._exit(1)
