"""The most steps a second that this machine's cores could take, with no agent at all."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from levelfleet.envs.making import draw_level, make_env
from levelfleet.envs.procgen.env import stock_env
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.spec.envs import EnvSpec

_SLOTS, _LEVELS = 16, 4
# For every process to make its envs.
_HEAD_START_SECONDS = 1.0


def simulator_limit(spec: EnvSpec, cores: int, seconds: float) -> float:
    """With random actions, in a process for each core. It forks, so call it before any thread."""
    if isinstance(spec, ProcgenSpec):
        stock_env(spec, 0).close()  # it loads the games' images once for all of them
    begin = time.monotonic() + _HEAD_START_SECONDS
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        return sum(pool.map(partial(_rate, spec, begin, seconds), range(cores)))


def _rate(spec: EnvSpec, begin: float, seconds: float, seed: int) -> float:
    step = _stepper(spec, np.random.default_rng(seed))
    step()
    while time.monotonic() < begin:
        step()
    steps, began = 0, time.monotonic()
    while (spent := time.monotonic() - began) < seconds:
        steps += step()
    return steps / spent


def _stepper(spec: EnvSpec, rng: np.random.Generator) -> Callable[[], int]:
    """A function that steps some envs, and says how many."""
    if isinstance(spec, ProcgenSpec):
        games = [
            stock_env(spec, draw_level(spec, spec.levels, rng), _SLOTS) for _ in range(_LEVELS)
        ]

        def step_games() -> int:
            for game in games:
                game.act(rng.integers(game.ac_space.eltype.n, size=_SLOTS))
                game.observe()
            return _LEVELS * _SLOTS

        return step_games
    env = make_env(spec, _SLOTS, lambda slot: draw_level(spec, spec.levels, rng))
    actions, bounds = env.spaces.actions, env.spaces.bounds

    def step() -> int:
        if bounds:
            env.step(rng.normal(size=(_SLOTS, actions)).clip(*bounds).astype(np.float32))
        else:
            env.step(rng.integers(actions, size=_SLOTS))
        return _SLOTS

    return step
