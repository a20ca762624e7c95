"""Makes the simulator that an env's spec names."""

from collections.abc import Callable

import numpy as np

from levelfleet.core.levels import ALL_LEVELS, UNSEEDED, LevelSet
from levelfleet.envs.atari.spec import AtariSpec
from levelfleet.envs.base import BatchedEnv
from levelfleet.envs.gym.env import GymEnv
from levelfleet.envs.procgen import env as procgen
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.spec.envs import EnvSpec


def make_env(
    spec: EnvSpec, slots: int, next_level: Callable[[int], int], seed: int = 0, cores: int = 1
) -> BatchedEnv:
    """With `cores` above 1, its steps run beside the calling thread, on that many cores at most."""
    arguments = spec, slots, next_level, seed, cores
    if isinstance(spec, ProcgenSpec):
        kind = procgen.GeneratedAssetsEnv if spec.use_generated_assets else procgen.ProcgenEnv
        return kind(*arguments)
    if isinstance(spec, AtariSpec):
        from levelfleet.envs.atari.env import AtariEnv
        from levelfleet.envs.atari.variant import AtariVariantEnv

        return (AtariVariantEnv if spec.is_variant else AtariEnv)(*arguments)
    return GymEnv(*arguments)


def draw_level(spec: EnvSpec, levels: LevelSet, rng: np.random.Generator) -> int:
    """A uniform draw. Where a level is only a reset seed, `all` needs none."""
    if levels == ALL_LEVELS and not isinstance(spec, ProcgenSpec):
        return UNSEEDED
    return levels[int(rng.integers(len(levels)))]
