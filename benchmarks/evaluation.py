"""An evaluate job's rate against a bare batched loop, and memory over many level switches."""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet
import torch

from benchmarks.cells import Cells
from benchmarks.common import fresh_cluster
from levelfleet import load_policy, load_spec
from levelfleet.envs.making import make_env
from levelfleet.training.task import Task

ENV = {"id": "procgen/coinrun", "levels": "0-499"}
CORES = len(os.sched_getaffinity(0))


def bare_loop(policy_path: Path, seconds: float = 10) -> float:
    """Steps a second of one core: 64 stock envs that never wait for an episode's end."""
    from procgen import ProcgenGym3Env

    torch.set_num_threads(1)
    env = ProcgenGym3Env(64, "coinrun", distribution_mode="easy", num_levels=500, num_threads=0)
    network, steps, began = load_policy(policy_path).network, 0, time.perf_counter()
    with torch.inference_mode():
        while time.perf_counter() - began < seconds:
            logits = network(torch.from_numpy(env.observe()[1]["rgb"][:, None]))[0]
            env.act(logits.softmax(dim=1).multinomial(1)[:, 0].numpy())
            steps += 64
    return steps / (time.perf_counter() - began)


def bare_rate(policy_path: Path) -> float:
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        return sum(pool.map(bare_loop, [policy_path] * CORES, chunksize=1))


def rates() -> dict[str, float]:
    """The job's time is from its submission to its results, on a warm cluster.

    The loop runs before it and after it, as a shared machine's speed drifts.
    """
    task = Task(load_spec({"env": ENV, "network": "nature"}))
    with tempfile.TemporaryDirectory() as folder:
        policy = Path(folder, "untrained.safetensors")
        policy.write_bytes(task.policy_file(task.new_network().weights(), 0))
        before = bare_rate(policy)
        with fresh_cluster() as client:
            spec = {"kind": "evaluate", "env": ENV, "policy": str(policy), "episodes": 3}
            client.submit(spec, {"env.levels": "0-19", "env.max_episode_steps": 5}).wait()
            began = time.perf_counter()
            status = client.submit(spec).wait()
            seconds = time.perf_counter() - began
            table = pyarrow.parquet.read_table(Path(status.folder, "episodes.parquet"))
        bare = (before + bare_rate(policy)) / 2
    assert len(table) == 1500
    return {"bare": bare, "job": status.steps / seconds, "seconds": seconds}


def level_switches(count: int = 100_000, slots: int = 50) -> dict[str, float]:
    """Every step ends an episode. A tenth of the levels are new, so that the cache turns over."""
    env_spec = load_spec({"env": {"id": "procgen/bigfish", "max_episode_steps": 1}}).env
    rng, megabytes = np.random.default_rng(0), []
    env = make_env(
        env_spec, slots, lambda _: int(rng.integers(10**9 if rng.random() < 0.1 else 99))
    )
    for _ in range(count // slots):
        env.step(np.zeros(slots, np.int32))
        megabytes.append(psutil.Process().memory_info().rss / 1e6)
    return {"mb_after_a_fifth": megabytes[len(megabytes) // 5], "mb_at_the_end": megabytes[-1]}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cells = Cells("evaluation")
    found = cells.get("rate", rates)
    print(f"the job: {found['job']:,.0f} steps/s, {found['job'] / found['bare']:.0%} of the loop's")
    print("100,000 level switches:", cells.get("level switches", level_switches))


if __name__ == "__main__":
    main()
