"""What one learner can take in, and what it costs to send its weights to as many actors.

Actor connections, all in one other process, replay recorded unrolls as fast as they are granted.
The learner's real server decodes and checks them and builds batches, and nothing is trained.
"""

import argparse
import asyncio
import multiprocessing
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import grpc
import psutil
import redis

from benchmarks.cells import Cells
from levelfleet import load_spec
from levelfleet.algorithms.batch import Batch
from levelfleet.cluster import programs
from levelfleet.cluster.addresses import LOOPBACK, free_ports
from levelfleet.core.unroll import ShardPosition
from levelfleet.core.versions import build_of
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.training.actor.actor import Actor
from levelfleet.training.task import Task
from levelfleet.transport.codec import encode_unroll
from levelfleet.transport.rpc import Credentials
from levelfleet.transport.v1 import unrolls_pb2, unrolls_pb2_grpc
from levelfleet.transport.weights import open_slot
from levelfleet.worker.learner.exchange import Exchange
from levelfleet.worker.learner.server import UnrollServer

SLOTS, ROLLOUT, SECONDS = 16, 32, 6
CREDENTIALS = Credentials.from_environment("benchmark-token-of-no-value")


def make_task(game: str, connections: int, network: str = "nature") -> Task:
    algorithm = {"name": "appo", "envs": SLOTS * connections, "rollout": ROLLOUT, "batch_envs": 64}
    return Task(load_spec({"env": f"procgen/{game}", "algorithm": algorithm, "network": network}))


def record(task: Task, count: int = 16) -> list[bytes]:
    actor = Actor(task, lambda: None)
    actor.open(0, ShardPosition())
    unrolls = (actor.roll_out([0])[0] for _ in range(count))
    return [encode_unroll(unroll, 1, 0).SerializeToString() for unroll in unrolls]


def replay(address: str, recorded: list[bytes], connections: int) -> None:
    async def one_actor(number: int) -> None:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        stub = unrolls_pb2_grpc.UnrollsStub(grpc.aio.insecure_channel(address, options))
        call = stub.Exchange(metadata=CREDENTIALS.metadata)
        hello = unrolls_pb2.Hello(
            task=1, actor=str(number), env_build=build_of(ProcgenSpec.libraries)
        )
        await call.write(unrolls_pb2.ActorMessage(hello=hello))
        async for grant in call:
            message = unrolls_pb2.ActorMessage()
            message.unroll.ParseFromString(recorded[(number + grant.sequence) % len(recorded)])
            message.unroll.shard, message.unroll.sequence = grant.shard, grant.sequence
            await call.write(message)

    async def all_actors() -> None:
        await asyncio.gather(*map(one_actor, range(connections)))

    asyncio.run(all_actors())


def ingest(game: str, connections: int) -> dict[str, float]:
    task = make_task(game, connections)
    recorded, exchange = record(task), Exchange(task, lambda *_: None, lambda seconds: None)
    exchange.start([ShardPosition()] * connections)
    exchange.set_roster([str(number) for number in range(connections)])
    with closing(UnrollServer(LOOPBACK, CREDENTIALS)) as server, server.serving(1, exchange, print):
        arguments = (server.address, recorded, connections)
        actors = multiprocessing.get_context("spawn").Process(target=replay, args=arguments)
        actors.start()
        try:
            for _ in range(connections):  # every connection is up, and the queue is steady
                exchange.collect()
            began, cpu, steps = time.perf_counter(), time.process_time(), 0
            while time.perf_counter() - began < SECONDS:
                steps += Batch(exchange.collect().unrolls)["actions"].size
            wall, cpu = time.perf_counter() - began, time.process_time() - cpu
        finally:
            actors.kill()
    return {
        "frames_per_second": steps / wall,
        "frames_per_core_second": steps / cpu,
        "bytes_per_frame": sum(map(len, recorded)) / (len(recorded) * SLOTS * ROLLOUT),
    }


@contextmanager
def private_redis() -> Iterator[tuple[str, psutil.Process]]:
    with programs.scratch_folder() as scratch:
        place, (port,) = (
            programs.Site(LOOPBACK, CREDENTIALS.token, scratch),
            free_ports(LOOPBACK, 1),
        )
        program = programs.redis_server(place, programs.find_redis() or "redis-server", port)
        server = psutil.Popen(program.command, stdout=subprocess.DEVNULL)
        try:
            while not program.is_ready():
                time.sleep(0.05)
            yield programs.redis_url(f"{LOOPBACK}:{port}", place.token), server
        finally:
            server.kill()


def broadcast(network: str, readers: int, versions: int = 5) -> dict[str, float]:
    """Each reader has a connection of its own, and fetches every version once."""
    weights = make_task("starpilot", 4, network).new_network().weights()
    with private_redis() as (url, server), ThreadPoolExecutor(readers) as pool:
        slots = [open_slot(url, "weights") for _ in range(readers)]
        for slot in slots:
            slot._redis = redis.Redis.from_url(url, socket_timeout=60)  # type: ignore[attr-defined]
            slot.version()
        began, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
        for version in range(versions):
            slots[0].put(version, weights)
            assert set(pool.map(lambda slot: slot.get()[0], slots)) == {version}
        wall, cpu = time.perf_counter() - began, sum(server.cpu_times()[:2]) - cpu
    return {
        "megabytes": sum(array.nbytes for array in weights.values()) / 1e6,
        "seconds_to_reach_all": wall / versions,
        "redis_cpu_ms_per_reader": 1000 * cpu / (versions * readers),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cells, runs = Cells("ingest"), {}
    for count in (64, 256):
        for game in ("starpilot", "coinrun", "bigfish"):
            runs[f"{game}, {count} connections"] = partial(ingest, game, count)
        runs[f"weights, {count} readers"] = partial(broadcast, "impala", count)
    for name, run in runs.items():
        figures = (f"{key} {value:,.2f}" for key, value in cells.get(name, run).items())
        print(f"{name}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
