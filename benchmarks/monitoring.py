"""What monitoring costs, as CPU time, and how quick the live page is with 10,000 levels.

On two cores, training speed varies by more than monitoring could change it. So this measures the
CPU time of each thing that monitors, as a share of the cores, while a job keeps them busy.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from benchmarks.cells import HERE, Cells
from benchmarks.common import cluster_processes, fresh_cluster
from levelfleet import Client, Job
from levelfleet.cluster.addresses import LOOPBACK, free_ports
from levelfleet.store.home import Home

JOB = {"env": "procgen/starpilot", "network": "nature", "algorithm": {"rollout": 32}, "steps": "1B"}
ROUNDS, SECONDS = 3, 30


def fetch(client: Client, path: str) -> float:
    """Returns the seconds after which a browser would ask again."""
    headers = {"Authorization": f"Bearer {Home(client.home).token()}"}
    with build_opener(ProxyHandler({})).open(
        Request(f"{client.page}{path}", None, headers)
    ) as page:
        page.read()
        return float(page.headers["Levelfleet-Refresh"])


def cpu_seconds(client: Client, others: list[psutil.Process]) -> float:
    """Of all but the workers: the coordinator, Ray, Redis, and whatever watches them."""
    total = 0.0
    for process in [*cluster_processes(client), *others]:
        with suppress(psutil.Error):
            total += (
                0 if "ray::Levelfleet" in process.cmdline()[0] else sum(process.cpu_times()[:2])
            )
    return total


def measure(client: Client, job: Job, others: list[psutil.Process], pause: Callable[[], float]):
    began, used = time.time(), cpu_seconds(client, others)
    while time.time() - began < SECONDS:
        time.sleep(pause())
    share = (cpu_seconds(client, others) - used) / (time.time() - began) / psutil.cpu_count()
    rows = job.metrics().query(f"time - seconds > {began}")
    return {"share": share, "steps_per_second": rows["steps_per_second"].median()}


def start_prometheus(client: Client, folder: str) -> subprocess.Popen[bytes]:
    text = (HERE.parent / "deploy/monitoring/prometheus.yml").read_text()
    text = text.replace("http://ray-head:8265", str(client.dashboard))
    text = text.replace("/secrets/token", json.dumps(str(Home(client.home).token_file)))
    Path(folder, "prometheus.yml").write_text(text)
    listen = f"--web.listen-address={LOOPBACK}:{free_ports(LOOPBACK, 1)[0]}"
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"
    return subprocess.Popen(["prometheus", listen, *flags], cwd=folder)


def cost(client: Client) -> dict[str, dict[str, float]]:
    """Rounds take turns. TensorBoard's files and Ray's gauges are on in both."""
    found: dict[str, list[dict[str, float]]] = {"unwatched": [], "watched": []}
    for _ in range(ROUNDS):
        for name, rounds in found.items():
            job = client.submit(JOB | {"wandb": {"mode": "offline"} if name == "watched" else None})
            others, pause = [], partial(float, 2)
            with tempfile.TemporaryDirectory() as folder:
                if name == "watched":
                    others = [psutil.Process((server := start_prometheus(client, folder)).pid)]
                    pause = partial(fetch, client, f"/jobs/{job.id}")
                try:
                    next(status for status in job.watch() if status.steps >= 16_384)
                    rounds.append(measure(client, job, others, pause))
                finally:
                    if others:
                        server.terminate()
                        server.wait()
            job.cancel()
    return {
        name: {key: round(median(r[key] for r in rounds), 4) for key in rounds[0]}
        for name, rounds in found.items()
    }


def page_seconds(client: Client) -> dict[str, float]:
    job = client.submit({"kind": "experts", "env": {"id": "procgen/maze", "levels": "0-9999"}})
    job.cancel()
    times: dict[str, list[float]] = {"/": [], f"/jobs/{job.id}": []}
    for path, seconds in [*times.items()] * 9:
        began = time.monotonic()
        fetch(client, path)
        seconds.append(time.monotonic() - began)
    return {
        k: round(median(v), 3) for k, v in zip(("overview", "job"), times.values(), strict=True)
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cells = Cells("monitoring")
    with fresh_cluster() as client:
        for name, run in {"cost": cost, "page with 10,000 levels": page_seconds}.items():
            print(name, cells.get(name, partial(run, client)), flush=True)


if __name__ == "__main__":
    main()
