"""Samples trained per second by the learner alone, against a plain eager float32 loop.

It uses the GPU where there is one, and needs only torch, numpy, pydantic, pyyaml, safetensors,
xxhash and zstandard. Both sides make PPO updates of 3 epochs in minibatches of 2048, starting
from uint8 frames in the host's memory. The first update of each is warm-up.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch.distributions import Categorical

from benchmarks.cells import Cells
from benchmarks.synthetic import synthetic_unrolls
from levelfleet.policies.devices import pick_device
from levelfleet.spec.job import load_spec
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task

MINIBATCH = 2048
NO_RECORDS = SimpleNamespace(log=print, read_file=None)


def plain_update(task: Task, device: torch.device) -> Callable[[], object]:
    """PPO as a single-file script has it: NCHW, float32, and the whole minibatch at once."""
    network = task.new_network().to(device, memory_format=torch.contiguous_format)
    optimizer = torch.optim.Adam(network.parameters(), 5e-4, eps=1e-5)
    parts = [unroll.arrays for unroll in synthetic_unrolls(task)]
    frames = np.concatenate([p["frames"][p["stacks"][:, :-1].ravel()] for p in parts])
    frames = np.ascontiguousarray(frames.transpose(0, 3, 1, 2))
    names = ("actions", "log_probs", "values", "rewards")
    columns = [np.concatenate([part[name].ravel() for part in parts]) for name in names]

    def update() -> float:
        data = [torch.from_numpy(array).to(device) for array in (frames, *columns)]
        for _ in range(task.spec.algorithm.epochs):
            for rows in torch.randperm(len(frames), device=device).split(MINIBATCH):
                pixels, actions, old_log_probs, old_values, returns = (d[rows] for d in data)
                logits, values = network.heads(network.encoder(pixels / 255))
                policy, gains = (
                    Categorical(logits=logits, validate_args=False),
                    returns - old_values,
                )
                gains = (gains - gains.mean()) / (gains.std() + 1e-8)
                ratios = (policy.log_prob(actions) - old_log_probs).exp()
                surrogate = torch.min(ratios * gains, ratios.clamp(0.8, 1.2) * gains)
                loss = (0.25 * (values - returns) ** 2 - surrogate - 0.01 * policy.entropy()).mean()
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
                optimizer.step()
        return loss.item()

    return update


def samples_per_second(update: Callable[[], object], samples: int, seconds: float) -> float:
    update()
    began, updates = time.perf_counter(), 0
    while not updates or time.perf_counter() - began < seconds:
        update()
        updates += 1
    return samples * updates / (time.perf_counter() - began)


def measure(network: str, envs: int, rollout: int, seconds: float) -> dict[str, float]:
    device, cores = pick_device("auto"), len(os.sched_getaffinity(0))
    minibatches = max(envs * rollout // MINIBATCH, 1)
    algorithm = {"envs": envs, "rollout": rollout, "minibatches": minibatches}
    spec = {"env": "procgen/starpilot", "network": network, "algorithm": algorithm}
    rate = partial(samples_per_second, samples=3 * envs * rollout, seconds=seconds)
    torch.set_num_threads(cores)
    rates = {"plain": rate(plain_update(Task(load_spec(spec)), device))}
    torch.set_num_threads(1)
    for precision in ("float32", "auto"):
        task = Task(load_spec(spec | {"precision": precision}))
        trainer = Trainer(task, NO_RECORDS, lambda: None, device=device.type, threads=cores)
        rates[precision] = rate(partial(trainer.learn, synthetic_unrolls(task), 0, 0.0))
    return rates


def show(network: str, rates: dict[str, float]) -> None:
    print(f"{network}: the plain loop trains {rates['plain']:,.0f} samples/s")
    for precision in ("float32", "auto"):
        ratio = rates[precision] / rates["plain"]
        print(f"  {precision}: {rates[precision]:,.0f}, {ratio:.2f} times the plain loop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="a tiny run, which is not stored")
    if parser.parse_args().smoke:
        return show("nature", measure("nature", 2, 4, 0))
    on_gpu, cells = torch.cuda.is_available(), Cells("learner")
    hardware = torch.cuda.get_device_name() if on_gpu else "cpu"
    for network in ("nature", "impala"):
        run = partial(measure, network, 64, 256 if on_gpu else 32, 5)
        show(network, cells.get(f"{network} on {hardware}", run))


if __name__ == "__main__":
    main()
