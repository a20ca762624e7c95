"""Memory and policy lag while the learner of an `appo` job runs a tenth of the time.

The learner's process is stopped for 0.9 s of every second. Growth compares the whole cluster's mean
PSS over the last two minutes with that over the two minutes after a five-minute warm-up.
"""

import argparse
import time
from statistics import fmean
from typing import Any

import psutil

from benchmarks.cells import Cells
from benchmarks.common import cluster_processes, fresh_cluster, memory_gb, metrics
from levelfleet import load_spec

AGENT = {"name": "appo", "rollout": 32, "epochs": 1, "minibatches": 1}
SPEC = {"env": "procgen/starpilot", "algorithm": AGENT, "network": "nature", "steps": "1G"}
WARM_UP_SECONDS = 300
WINDOW_SECONDS = 120


def soak(seconds: float) -> dict[str, Any]:
    with fresh_cluster() as client:
        job = client.submit(SPEC)
        status = next(status for status in job.watch() if status.steps)
        learner = psutil.Process(next(w.pid for w in status.workers if w.role == "learner"))
        began, samples = time.monotonic(), {0.0: 0.0}
        while (now := time.monotonic() - began) < seconds:
            learner.suspend()
            if now - max(samples) >= 10:
                samples[now] = memory_gb(cluster_processes(client))["pss"]
            time.sleep(max(now + 0.9 - (time.monotonic() - began), 0))
            learner.resume()
            time.sleep(0.1)
        rows = metrics(job.cancel())

    def mean_from(start: float) -> float:
        return fmean(gb for at, gb in samples.items() if start <= at < start + WINDOW_SECONDS)

    first, last = mean_from(WARM_UP_SECONDS), mean_from(seconds - WINDOW_SECONDS)
    return {
        "warm_gb": first,
        "final_gb": last,
        "growth_percent": 100 * (last / first - 1),
        "updates": len(rows),
        "most_lag": max(row["policy_lag_max"] for row in rows),
        "lag_cap": load_spec(SPEC).algorithm.lag_limit,
        "dropped_unrolls": sum(row["dropped_unrolls"] for row in rows),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    minutes = parser.parse_args().minutes
    print(Cells("soak").get(f"{minutes} minutes", lambda: soak(60 * minutes)))


if __name__ == "__main__":
    main()
