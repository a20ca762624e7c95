"""Procgen, Atari and Gymnasium behind one batched interface."""

from collections.abc import Callable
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
    if isinstance(spec, ProcgenSpec):
        kind = procgen.GeneratedAssetsEnv if spec.use_generated_assets else procgen.ProcgenEnv
        return kind(spec, slots, next_level, seed)
    if isinstance(spec, AtariSpec):
        from levelfleet.envs.atari import AtariEnv
        from levelfleet.envs.atari_variant import AtariVariantEnv

        return (AtariVariantEnv if spec.is_variant else AtariEnv)(spec, slots, next_level, seed)
    assert isinstance(spec, GymSpec)
    return GymEnv(spec, slots, next_level, seed)


@lru_cache(maxsize=64)
def spaces_of(spec: EnvSpec) -> Spaces:
    if isinstance(spec, ProcgenSpec):
        return procgen.SPACES  # spares the learner Procgen's 350 MB of assets
    if isinstance(spec, GymSpec):
        return spec.spaces
    return make_env(spec, 1, lambda slot: UNSEEDED).spaces


def draw_level(spec: EnvSpec, levels: LevelSet, rng: np.random.Generator) -> int:
    """A uniform draw. Where a level is only a reset seed, `all` needs none."""
    if levels == ALL_LEVELS and not isinstance(spec, ProcgenSpec):
        return UNSEEDED
    return levels[int(rng.integers(len(levels)))]
