"""One attempt at a task that plays episodes or compares results. Neither has a checkpoint."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import lru_cache

from levelfleet.envs import spaces_of
from levelfleet.errors import BadInput, TaskError
from levelfleet.evaluation.comparison import compare
from levelfleet.evaluation.playing import play
from levelfleet.evaluation.results import Summary
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.networks.policy import policy_from_bytes
from levelfleet.plans import PlayPlan
from levelfleet.replays import dump_replay
from levelfleet.reports import Ending, Records, TaskFiles
from levelfleet.spec.envs import resolve_env
from levelfleet.versions import env_build


def run_play(plan_text: str, records: Records, check_stop: Callable[[], None]) -> Ending:
    plan = PlayPlan.loads(plan_text)
    env = resolve_env(plan.env)
    network, spaces = (
        network_in(records.read_file(plan.policy)) if plan.policy else None,
        spaces_of(env),
    )
    if network and network.spaces != spaces:
        raise TaskError(f"the policy is for {network.spaces}, but {env.id} has {spaces}")
    episodes = play(network, env, plan.starts, plan.manner, check_stop, record=bool(plan.output))
    if plan.output:
        header = {"env": plan.env, "env_build": env_build(env.family)} | asdict(spaces)
        records.save(0, TaskFiles(output=dump_replay(header, episodes)))
    return Ending("finished", episodes=[played for played, _ in episodes])


def run_comparison(plan_text: str, records: Records, check_stop: Callable[[], None]) -> Ending:
    plan = json.loads(plan_text)
    try:
        summaries = [Summary.loads(records.read_file(path)) for path in plan["summaries"]]
        comparison = compare(summaries, plan["suite"], check_stop=check_stop)
    except BadInput as error:
        raise TaskError(str(error)) from None
    for warning in comparison.warnings:
        records.log("warning", warning)
    records.save(0, TaskFiles(output=comparison.dumps()))
    return Ending("finished")


PLANNED_STAGES = {"play": run_play, "compare": run_comparison}


@lru_cache(maxsize=2)
def network_in(policy_file: bytes) -> ActorCritic:
    try:
        return policy_from_bytes(policy_file).network
    except BadInput as error:
        raise TaskError(f"cannot open the policy: {error}") from None
