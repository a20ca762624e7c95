"""The coordinator's process. It keeps nothing that the store cannot give back, so whenever it
cannot go on, it exits and is started again."""

import asyncio
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from levelfleet.coordinator.api.jobs import JobsApi
from levelfleet.coordinator.api.workers import WorkersApi
from levelfleet.coordinator.bulletin import Bulletin
from levelfleet.coordinator.deleting import finish_removing
from levelfleet.coordinator.gauges import Gauges
from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.coordinator.scheduling.ray_fleet import RayFleet
from levelfleet.coordinator.scheduling.scheduler import Scheduler
from levelfleet.core.errors import ClusterError, LevelfleetError
from levelfleet.core.settings import Settings
from levelfleet.transport.rpc import MAX_CONTROL_BYTES, Credentials, host_of, open_server
from levelfleet.transport.v1 import jobs_pb2_grpc, workers_pb2_grpc
from levelfleet.web.live.server import LivePage

_TICK_SECONDS = 0.25
_NODES_SECONDS = 1.0
_DORMANT_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Addresses(NamedTuple):
    listen: str
    advertised: str
    """How workers reach `listen`."""
    ray: str
    page: str
    dashboard: str
    """Its URL, as a browser reaches it."""
    also: str = ""
    """A second address to listen on."""


async def serve(
    lifecycle: Lifecycle, fleet: RayFleet, settings: Settings, addresses: Addresses
) -> None:
    credentials = Credentials.from_environment()
    # The URL may hold a password, so it does not come as an argument.
    scheduler = Scheduler(lifecycle, fleet, settings, os.environ["LEVELFLEET_WEIGHTS_URL"])
    server, _ = open_server(addresses.listen, credentials, MAX_CONTROL_BYTES, addresses.also)
    jobs_pb2_grpc.add_JobsServicer_to_server(JobsApi(lifecycle, scheduler, addresses.ray), server)
    workers = WorkersApi(lifecycle, scheduler, settings)
    workers_pb2_grpc.add_WorkersServicer_to_server(workers, server)
    checks = health.aio.HealthServicer()
    await checks.set("levelfleet.v1.Jobs", health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)

    stopping = asyncio.Event()

    def stop() -> None:
        stopping.set()
        scheduler.drain()  # at once, as the workers may have had the same signal

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    scheduler.pool.set_nodes(await fleet.nodes())
    page = LivePage(lifecycle.store, scheduler, credentials.token, addresses.dashboard)
    await page.start(addresses.page)
    await server.start()
    _log.info("serving on %s", addresses.listen)
    gauges, published_at = Gauges(lifecycle.store, scheduler), 0.0
    bulletin = Bulletin(lifecycle.store, settings)

    watcher = asyncio.create_task(_watch_nodes(fleet, scheduler, settings, stopping))
    while not stopping.is_set() or scheduler.groups:
        if watcher.done():
            watcher.result()
        scheduler.tick()
        lifecycle.mirrors.tend()
        bulletin.publish(scheduler.activities)
        if time.monotonic() - published_at > settings.heartbeat:
            gauges.publish()
            published_at = time.monotonic()
        await _pause(scheduler, _TICK_SECONDS, stopping)
    await page.close()
    await server.stop(grace=0.3)
    lifecycle.mirrors.close(settings.stop_timeout)


async def _pause(scheduler: Scheduler, seconds: float, stopping: asyncio.Event) -> None:
    """Longer while the cluster is dormant, until a job or a signal comes."""
    due = time.monotonic() + scheduler.pace(0)
    await asyncio.sleep(seconds)
    while (left := due - time.monotonic()) > 0 and scheduler.pace(0) and not stopping.is_set():
        await asyncio.sleep(min(left, _DORMANT_SECONDS))


async def _watch_nodes(
    fleet: RayFleet, scheduler: Scheduler, settings: Settings, stopping: asyncio.Event
) -> None:
    while True:
        await _pause(scheduler, _NODES_SECONDS, stopping)
        try:
            nodes = await asyncio.wait_for(fleet.nodes(), settings.head_timeout)
        except Exception as error:
            raise ClusterError(f"Ray's head does not answer: {error!r}") from None
        scheduler.pool.set_nodes(nodes)


def main(home: str, addresses: Addresses) -> None:
    settings = Settings.from_environment()
    lifecycle = Lifecycle(Path(home), settings)
    lifecycle.recover()
    fleet = RayFleet(addresses.advertised, settings)
    session = fleet.connect(addresses.ray, host_of(addresses.listen))
    if lifecycle.store.swap_fact("ray_session", session) not in (None, session):
        for job in lifecycle.store.open_jobs():
            text = "Ray's head was restarted; the cluster formed again"
            lifecycle.job(job["id"]).log("warning", text)
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(serve(lifecycle, fleet, settings, addresses))
    with suppress(Exception):
        lifecycle.store.close()
    finish_removing()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    status = 1
    try:
        main(sys.argv[1], Addresses(*sys.argv[2:]))
        status = 0
    except LevelfleetError as error:
        _log.error("%s", error)
    except BaseException:
        _log.exception("the coordinator failed")
    os._exit(status)  # Ray's own exit handlers wait for a head that may be gone
