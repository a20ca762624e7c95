"""Steps trained per second: the whole cluster against Stable-Baselines3, in turns.

Synchronous PPO in float32 on starpilot (easy, 200 levels): 64 envs, rollout 256, 3 epochs,
minibatches of 2048, Nature CNN. The first update is warm-up, and is not counted.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.common import HERE, Cells, cluster_processes, fresh_cluster, memory_gb, metrics

STEPS_PER_UPDATE = 64 * 256


def rate(update_ends: list[float]) -> float:
    return (len(update_ends) - 1) * STEPS_PER_UPDATE / (update_ends[-1] - update_ends[0])


def levelfleet(updates: int) -> dict[str, float]:
    spec = {
        "env": "procgen/starpilot",
        "network": "nature",
        "precision": "float32",
        "steps": updates * STEPS_PER_UPDATE,
        "resources": {"device": "cpu"},
    }
    with fresh_cluster() as client:
        job, samples = client.submit(spec), []
        while not job.status().done:
            samples.append(memory_gb(cluster_processes(client)))
            time.sleep(3)
        ends = [row["time"] for row in metrics(job.wait())]
    peaks = {f"peak_{kind}_gb": max(s[kind] for s in samples) for kind in ("pss", "rss")}
    return {"steps_per_second": rate(ends)} | peaks


def stable_baselines(python: Path, updates: int) -> dict[str, float]:
    command = [python, HERE / "peers/sb3_ppo.py", str(updates)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {"steps_per_second": rate(json.loads(printed.splitlines()[-1]))}


def install_peer(folder: Path) -> Path:
    python = folder / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    procgen = "procgen" if sys.version_info < (3, 11) else "procgen-mirror"
    packages = ["stable-baselines3==2.9.2", "torch==2.13.0", "numpy<2", f"{procgen}==0.10.7"]
    subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--peer-env", type=Path, default=HERE / ".peers/sb3")
    options = parser.parse_args()
    python, cells, ratios = install_peer(options.peer_env), Cells("speed"), []

    def one_round() -> dict[str, dict[str, float]]:
        """One cell, so that a ratio never compares two different runs."""
        peer = stable_baselines(python, options.updates)
        return {"stable_baselines3": peer, "levelfleet": levelfleet(options.updates)}

    for number in range(1, options.rounds + 1):
        peer, ours = cells.get(f"round {number}", one_round).values()
        ratios.append(ours["steps_per_second"] / peer["steps_per_second"])
        print(
            f"round {number}: Levelfleet {ours['steps_per_second']:.0f} steps/s, "
            f"Stable-Baselines3 {peer['steps_per_second']:.0f}, ratio {ratios[-1]:.2f}; "
            f"peak memory {ours['peak_pss_gb']:.2f} GB PSS, {ours['peak_rss_gb']:.2f} GB RSS",
            flush=True,
        )
    print(f"median ratio {median(ratios):.2f}")


if __name__ == "__main__":
    main()
