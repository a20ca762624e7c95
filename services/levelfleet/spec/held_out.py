"""Which levels a policy has never learnt from."""

from collections.abc import Mapping, Sequence

from levelfleet.core.errors import SpecError
from levelfleet.core.levels import ALL_LEVELS, NO_LEVELS, LevelSet
from levelfleet.spec.envs import EnvSpec

LevelsByGame = Mapping[str, LevelSet]


def repeats_starts(env: EnvSpec, trained: LevelsByGame, trained_in: Sequence[EnvSpec]) -> bool:
    """Whether every seed begins an episode that training has met."""
    variants = [other.variant for other in trained_in if other.id == env.id] or [env.variant]
    return env.id in trained and not env.has_unseen_starts and env.variant in variants


def seen_levels(env: EnvSpec, trained: LevelsByGame, trained_in: Sequence[EnvSpec]) -> LevelSet:
    """Those that are not held out."""
    return (
        ALL_LEVELS if repeats_starts(env, trained, trained_in) else trained.get(env.id, NO_LEVELS)
    )


def check_held_out(
    field: str, env: EnvSpec, trained: LevelsByGame, trained_in: Sequence[EnvSpec]
) -> list[str]:
    seen = trained.get(env.id, NO_LEVELS)
    if seen == ALL_LEVELS:
        return [f"{field}: the training levels are unlimited, so nothing is held out"]
    if repeats_starts(env, trained, trained_in):
        return [f"{field}: every seed of {env.id} repeats a training start, so nothing is held out"]
    if env.levels != ALL_LEVELS and (overlap := env.levels & seen):
        raise SpecError(
            f"{field}: levels {str(overlap)[:60]} are trained on, so they are not held out; "
            "choose others, write levels: all, or set held_out: false"
        )
    return []
