"""The task that plays episodes. It has no checkpoint, and starts over after a fault."""

from collections.abc import Callable
from itertools import groupby
from operator import attrgetter

from levelfleet.core.errors import TaskError
from levelfleet.core.records import Ending, Records, TaskFiles
from levelfleet.envs.replays import dump_replay, replay_header
from levelfleet.jobs.evaluate.adapting import adapt
from levelfleet.jobs.evaluate.held_out import with_held_out
from levelfleet.jobs.evaluate.plan import PlayPlan
from levelfleet.policies.playing import play, policy_in
from levelfleet.spec.envs import stored_env
from levelfleet.spec.stages import Order


def play_episodes(order: Order, records: Records, check_stop: Callable[[], None]) -> Ending:
    plan = PlayPlan.loads(order.plan)
    env, policy_file = stored_env(plan.env), records.read_file(plan.policy) if plan.policy else b""
    policy, spaces = policy_in(policy_file) if plan.policy else None, env.spaces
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
        header = replay_header(env, spaces)
        records.save(0, TaskFiles(output=dump_replay(header, episodes)))
    results = with_held_out([played for played, _ in episodes], plan, policy and policy.metadata)
    return Ending("finished", episodes=results)
