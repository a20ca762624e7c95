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
    unlimited, repeating = [], []
    for game in env.per_game:
        if (seen := trained.get(game.id, NO_LEVELS)) == ALL_LEVELS:
            unlimited.append(game.id)
        elif repeats_starts(game, trained, trained_in):
            repeating.append(game.id)
        elif env.levels != ALL_LEVELS and (overlap := env.levels & seen):
            where = f" in {game.id}" * env.has_several_games
            raise SpecError(
                f"{field}: levels {str(overlap)[:60]} are trained on{where}, or were tuned on, so "
                "they are not held out; choose others, write levels: all, or set held_out: false"
            )
    where = f" of {', '.join(unlimited)}" * (len(unlimited) < len(env.ids))
    causes = {
        f"the training levels{where} are unlimited": unlimited,
        f"every seed of {', '.join(repeating)} repeats a training start": repeating,
    }
    return [f"{field}: {cause}, so nothing is held out" for cause in causes if causes[cause]]
