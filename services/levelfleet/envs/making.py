"""Makes the simulator that an env's spec names."""

from collections.abc import Callable

import numpy as np

from levelfleet.core.errors import BadInput
from levelfleet.core.levels import ALL_LEVELS, UNSEEDED, LevelSet
from levelfleet.envs.base import BatchedEnv
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.registry import implementation


def make_env(
    spec: EnvSpec, slots: int, next_level: Callable[[int], int], seed: int = 0, cores: int = 1
) -> BatchedEnv:
    """With `cores` above 1, its steps run beside the calling thread, on that many cores at most."""
    return _simulator(spec)(spec, slots, next_level, seed, cores)


def make_camera(spec: EnvSpec, env_seed: int) -> BatchedEnv:
    """One slot that can `render`. Given an episode's seed and actions, it plays that episode."""
    return _simulator(spec)(spec, 1, lambda slot: env_seed, 0, renders=True)


def _simulator(spec: EnvSpec) -> type[BatchedEnv]:
    if spec.has_several_games:
        raise BadInput(f"env.id: {spec.label} is several games; choose one, such as {spec.id}")
    return implementation(spec.simulator)


def draw_level(spec: EnvSpec, levels: LevelSet, rng: np.random.Generator) -> int:
    """A uniform draw. Where a level is only a reset seed, `all` needs none."""
    if levels == ALL_LEVELS and spec.accepts_unseeded:
        return UNSEEDED
    return levels[int(rng.integers(len(levels)))]
