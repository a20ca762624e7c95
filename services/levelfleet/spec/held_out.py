"""Which levels a policy has never learnt from."""

from collections.abc import Mapping, Sequence

from levelfleet.core.errors import SpecError
from levelfleet.core.levels import ALL_LEVELS, NO_LEVELS, LevelSet
from levelfleet.spec.envs import EnvSpec

LevelsByGame = Mapping[str, LevelSet]


def repeats_starts(env: EnvSpec, trained: LevelsByGame, trained_in: Sequence[EnvSpec]) -> bool:
    """Whether every seed begins an episode that training has met."""
    variants = [other.variant for other in trained_in if env.id in other.ids] or [env.variant]
    return env.id in trained and not env.has_unseen_starts and env.variant in variants


def seen_levels(env: EnvSpec, trained: LevelsByGame, trained_in: Sequence[EnvSpec]) -> LevelSet:
    """Those that are not held out."""
    return (
        ALL_LEVELS if repeats_starts(env, trained, trained_in) else trained.get(env.id, NO_LEVELS)
    )


def check_held_out(
    field: str, env: EnvSpec, trained: LevelsByGame, trained_in: Sequence[EnvSpec]
) -> list[str]:
    """Returns warnings."""
    found = (_check_game(field, game, trained, trained_in, env) for game in env.per_game)
    return list(dict.fromkeys(filter(None, found)))


def _check_game(
    field: str, env: EnvSpec, trained: LevelsByGame, trained_in: Sequence[EnvSpec], whole: EnvSpec
) -> str | None:
    where = f" in {env.id}" * whole.has_several_games
    seen = trained.get(env.id, NO_LEVELS)
    if seen == ALL_LEVELS:
        return f"{field}: the training levels{where} are unlimited, so nothing is held out"
    if repeats_starts(env, trained, trained_in):
        return f"{field}: every seed of {env.id} repeats a training start, so nothing is held out"
    if env.levels != ALL_LEVELS and (overlap := env.levels & seen):
        raise SpecError(
            f"{field}: levels {str(overlap)[:60]} are trained on{where}, so they are not held "
            "out; choose others, write levels: all, or set held_out: false"
        )
    return None
