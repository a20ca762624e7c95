"""The task that plays episodes. It has no checkpoint, and starts over after a fault."""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from levelfleet.core.episodes import EpisodeResult
from levelfleet.core.errors import TaskError
from levelfleet.core.formats.policy import levels_trained_on
from levelfleet.core.levels import LevelSet
from levelfleet.core.records import Ending, Records, TaskFiles
from levelfleet.envs.replays import dump_replay, replay_header
from levelfleet.jobs.evaluate.adapting import adapt
from levelfleet.jobs.evaluate.plan import PlayPlan
from levelfleet.policies.playing import env_for, play, policy_in
from levelfleet.spec.envs import stored_env
from levelfleet.spec.stages import Order


def play_episodes(order: Order, records: Records, check_stop: Callable[[], None]) -> Ending:
    plan = PlayPlan.loads(order.plan)
    env, policy_file = stored_env(plan.env), records.read_file(plan.policy) if plan.policy else b""
    policy = policy_in(policy_file) if plan.policy else None
    spaces = (env := env_for(policy, env)).spaces
    if policy and policy.spaces != spaces:
        raise TaskError(f"the policy is for {policy.spaces}, but {env.id} has {spaces}")
    if plan.settings.adapt:
        episodes = []
        for level, starts in groupby(plan.starts, attrgetter("level")):
            adapted = adapt(policy_file, env, level, plan.settings, check_stop)
            episodes += play(adapted, env, list(starts), plan.settings, check_stop)
    else:
        episodes = play(policy, env, plan.starts, plan.settings, check_stop, bool(plan.output))
    if plan.output:
        records.save(0, TaskFiles(output=dump_replay(replay_header(env, spaces), episodes)))
    results = _with_held_out([played for played, _ in episodes], plan, policy and policy.metadata)
    return Ending("finished", episodes=results)


def _with_held_out(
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
