"""Whether an episode was on a level that its policy never learnt from."""

from collections.abc import Sequence
from typing import Any

from levelfleet.core.episodes import EpisodeResult
from levelfleet.core.formats.policy import levels_trained_on
from levelfleet.core.levels import LevelSet
from levelfleet.jobs.evaluate.plan import PlayPlan


def with_held_out(
    episodes: Sequence[EpisodeResult], plan: PlayPlan, header: Any
) -> list[EpisodeResult]:
    """The plan judges by seeds, but an env that says which level it plays is believed.

    `header` is the policy's, or None for random actions.
    """
    knows_game = header and plan.env["id"] in levels_trained_on(header)
    listed = header.get("reported_levels") if knows_game else None
    met, new_seeds = LevelSet.parse(listed) if listed else None, set(plan.held_out)

    def is_held_out(played: EpisodeResult) -> bool:
        is_new_seed = played.level in new_seeds
        if played.reported_level < 0 or not knows_game:
            return is_new_seed
        if met is None:
            return is_new_seed and played.reported_level == played.level
        # A level that training was yet to draw is a training level still.
        is_other_env = plan.env.get("options") != header["env"].get("options")
        return played.reported_level not in met and (is_new_seed or is_other_env)

    return [played._replace(held_out=is_held_out(played)) for played in episodes]
