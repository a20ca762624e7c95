"""How the API copes with a thousand queued jobs, beside a running job of very many levels.

Times are medians at the client, and all but `status_api_ms` include building typed results.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks.cells import Cells
from benchmarks.common import cluster_processes, fresh_cluster

OTHER_JOBS = 1000
WATCHED_SECONDS = 15


def milliseconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - began)


def measure(levels: int) -> dict[str, float]:
    # Scattered seeds make the longest spec; one-step episodes leave little but the overhead.
    env = {"id": "procgen/maze", "levels": list(range(0, 2 * levels, 2)), "max_episode_steps": 1}
    agent = {"name": "ppo", "envs": 2, "rollout": 2, "epochs": 1, "minibatches": 1}
    spec = {"kind": "experts", "env": env, "algorithm": agent, "steps": 4, "priority": 1}
    with fresh_cluster() as client:
        (coordinator,) = (
            p for p in cluster_processes(client) if "levelfleet.cluster.coordinator" in p.cmdline()
        )
        empty = coordinator.memory_info().rss
        submit = milliseconds(lambda: client.submit(spec | {"network": "mlp"}))
        job = client.job(client.jobs()[0].id)
        for _ in range(OTHER_JOBS):
            client.submit({"env": "procgen/maze"})
        done, began = job.status().levels_done, time.monotonic()
        time.sleep(WATCHED_SECONDS)
        status = job.status()
        assert not status.done and len(status.experts) == levels
        call_status = partial(client._connection.call, "Status", job._request)
        return {
            "ms_per_level": 1000 * (time.monotonic() - began) / (status.levels_done - done),
            "submit_ms": submit,
            "status_api_ms": median(milliseconds(call_status) for _ in range(21)),
            "status_ms": median(milliseconds(job.status) for _ in range(21)),
            "jobs_ms": median(milliseconds(client.jobs) for _ in range(21)),
            "coordinator_growth_mb": (coordinator.memory_info().rss - empty) / 1e6,
        }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cells = Cells("large_jobs")
    small, large = (cells.get(f"{n} levels", partial(measure, n)) for n in (1000, 10_000))
    for name in small:
        print(
            f"{name}: {small[name]:.0f}, then {large[name]:.0f} ({large[name] / small[name]:.1f}x)"
        )


if __name__ == "__main__":
    main()
