"""Procgen, Atari and Gymnasium behind one batched interface."""

from collections.abc import Callable
from contextlib import closing
from functools import lru_cache

import numpy as np

from levelfleet.envs import procgen
from levelfleet.envs.base import UNSEEDED, BatchedEnv
from levelfleet.envs.gym import GymEnv
from levelfleet.levels.sets import ALL_LEVELS, LevelSet
from levelfleet.spaces import Spaces
from levelfleet.spec.envs import AtariSpec, EnvSpec, GymSpec, ProcgenSpec


def make_env(
    spec: EnvSpec, slots: int, next_level: Callable[[int], int], seed: int = 0, cores: int = 1
) -> BatchedEnv:
    """With `cores` above 1, its steps run beside the calling thread, on that many cores at most."""
    arguments = spec, slots, next_level, seed, cores
    if isinstance(spec, ProcgenSpec):
        kind = procgen.GeneratedAssetsEnv if spec.use_generated_assets else procgen.ProcgenEnv
        return kind(*arguments)
    if isinstance(spec, AtariSpec):
        from levelfleet.envs.atari import AtariEnv
        from levelfleet.envs.atari_variant import AtariVariantEnv

        return (AtariVariantEnv if spec.is_variant else AtariEnv)(*arguments)
    return GymEnv(*arguments)


def spaces_of(spec: EnvSpec) -> Spaces:
    if isinstance(spec, ProcgenSpec):
        return procgen.SPACES  # spares the learner Procgen's images
    return spec.spaces if isinstance(spec, GymSpec) else _atari_spaces(spec)


@lru_cache(maxsize=64)
def _atari_spaces(spec: EnvSpec) -> Spaces:
    with closing(make_env(spec, 1, lambda slot: UNSEEDED)) as env:
        return env.spaces


def draw_level(spec: EnvSpec, levels: LevelSet, rng: np.random.Generator) -> int:
    """A uniform draw. Where a level is only a reset seed, `all` needs none."""
    if levels == ALL_LEVELS and not isinstance(spec, ProcgenSpec):
        return UNSEEDED
    return levels[int(rng.integers(len(levels)))]
