"""The most steps a second that this machine's cores could take, with no agent at all."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from levelfleet.envs.making import draw_level, make_env
from levelfleet.spec.envs import EnvSpec

_SLOTS, _LEVELS = 16, 4
# For every process to make its envs.
_HEAD_START_SECONDS = 1.0


def simulator_limit(spec: EnvSpec, cores: int, seconds: float) -> float:
    """With random actions, in a process for each core. It forks, so call it before any thread."""
    spec.preload()  # once for all of them
    begin = time.monotonic() + _HEAD_START_SECONDS
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        return sum(pool.map(partial(_rate, spec, begin, seconds), range(cores)))


def _rate(spec: EnvSpec, begin: float, seconds: float, seed: int) -> float:
    rng, spaces = np.random.default_rng(seed), spec.spaces
    # Few levels, so that it times steps and not the making of levels.
    levels = [draw_level(spec, spec.levels, rng) for _ in range(_LEVELS)]
    env = make_env(spec, _SLOTS, lambda slot: levels[slot % _LEVELS])

    def rate_until(end: float) -> float:
        steps, began = 0, time.monotonic()
        while not steps or time.monotonic() < end:
            if bounds := spaces.bounds:
                env.step(rng.normal(size=(_SLOTS, spaces.actions)).clip(*bounds).astype(np.float32))
            else:
                env.step(rng.integers(spaces.actions, size=_SLOTS))
            steps += _SLOTS
        return steps / (time.monotonic() - began)

    rate_until(begin)
    return rate_until(time.monotonic() + seconds)
