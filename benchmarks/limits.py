"""The most steps a second that a workload's arithmetic and its env allow on this machine."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import Workload
from levelfleet import load_spec
from levelfleet.envs.making import draw_level, make_env
from levelfleet.training.task import Task

CORES = len(os.sched_getaffinity(0))


def matmul_flops(dtype: torch.dtype) -> float:
    """With every core busy, through whichever of torch's two libraries is quicker."""
    torch.set_num_threads(1)
    square, rates = torch.randn(1024, 1024).to(dtype), []
    for matrix in (square, square.to_mkldnn()) * 3:
        with ThreadPoolExecutor(CORES, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            began = time.perf_counter()
            list(pool.map(lambda m: torch.nn.functional.linear(m, m).shape, [matrix] * 10 * CORES))
            rates.append(10 * CORES * 2 * 1024**3 / (time.perf_counter() - began))
    return max(rates)


def flops_per_step(workload: Workload) -> float:
    """Of the plain network: acting once, and training for each epoch. No frame is shared."""
    task = Task(load_spec(workload.spec("float32")))
    network, layout = task.new_network(), task.layout
    stacks = torch.zeros(1, layout.frame_stack, *layout.spaces.frame_shape, dtype=torch.uint8)
    with FlopCounterMode(display=False) as counter:
        logits, values = network.heads(network.encoder(network.prepare(stacks)))
        acting = counter.get_total_flops()
        (logits.sum() + values.sum()).backward()
    return acting + workload.epochs * counter.get_total_flops()


def env_seconds_per_step(workload: Workload) -> float:
    spec, rng = load_spec(workload.spec("float32")).env, np.random.default_rng(0)
    env = make_env(spec, 16, lambda slot: draw_level(spec, spec.levels, rng))
    began = time.process_time()
    for _ in range(150):
        env.step(rng.integers(env.spaces.actions, size=16))
    return (time.process_time() - began) / (150 * 16)


def limits(workload: Workload, bfloat16: bool) -> dict[str, float]:
    flops, env = flops_per_step(workload), env_seconds_per_step(workload)
    found = {"mflop_per_step": flops / 1e6, "env_microseconds": env * 1e6}
    for name, dtype in (("float32", torch.float32), ("auto", torch.bfloat16))[: 1 + bfloat16]:
        found[f"{name}_gflops"] = (rate := matmul_flops(dtype)) / 1e9
        found[name] = 1 / (flops / rate + env / CORES)
    return found
