"""One attempt at a task that plays episodes or compares results. Neither has a checkpoint."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import groupby
from operator import attrgetter

from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.plans import PlayPlan, PlaySettings
from levelfleet.core.records import Ending, Records, TaskFiles
from levelfleet.envs.replays import dump_replay, replay_header
from levelfleet.jobs.compare.comparison import compare
from levelfleet.jobs.compare.runs import read_run
from levelfleet.jobs.evaluate.held_out import with_held_out
from levelfleet.policies.file import policy_from_bytes
from levelfleet.policies.playing import play
from levelfleet.policies.policy import Policy
from levelfleet.spec.envs import EnvSpec, stored_env

Adapt = Callable[[bytes, EnvSpec, int, PlaySettings, Callable[[], None]], Policy]
"""From a policy file, an env and a level to a policy that has practised there."""


def run_play(
    adapt: Adapt, plan_text: str, records: Records, check_stop: Callable[[], None]
) -> Ending:
    plan = PlayPlan.loads(plan_text)
    env, policy_file = stored_env(plan.env), records.read_file(plan.policy) if plan.policy else b""
    policy, spaces = policy_in(policy_file) if plan.policy else None, env.spaces
    if policy and policy.spaces != spaces:
        raise TaskError(f"the policy is for {policy.spaces}, but {env.id} has {spaces}")
    if plan.manner.adapt:
        episodes = []
        for level, starts in groupby(plan.starts, attrgetter("level")):
            adapted = adapt(policy_file, env, level, plan.manner, check_stop)
            episodes += play(adapted, env, list(starts), plan.manner, check_stop)
    else:
        episodes = play(policy, env, plan.starts, plan.manner, check_stop, bool(plan.output))
    if plan.output:
        header = replay_header(env, spaces)
        records.save(0, TaskFiles(output=dump_replay(header, episodes)))
    results = with_held_out([played for played, _ in episodes], plan, policy and policy.metadata)
    return Ending("finished", episodes=results)


def run_comparison(plan_text: str, records: Records, check_stop: Callable[[], None]) -> Ending:
    plan = json.loads(plan_text)

    def read(paths: dict[str, str], name: str) -> bytes:
        return records.read_file(paths[name]) if name in paths else b""

    try:
        runs = [read_run(job, partial(read, at), plan["suite"]) for job, at in plan["runs"].items()]
        comparison = compare(runs, plan["interval"], check_stop)
    except BadInput as error:
        raise TaskError(str(error)) from None
    for warning in comparison.warnings:
        records.log("warning", warning)
    records.save(0, TaskFiles(output=comparison.dumps()))
    return Ending("finished")


@lru_cache(maxsize=2)
def policy_in(policy_file: bytes) -> Policy:
    try:
        return policy_from_bytes(policy_file)
    except BadInput as error:
        raise TaskError(f"cannot open the policy: {error}") from None
