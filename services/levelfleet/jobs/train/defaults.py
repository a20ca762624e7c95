"""The defaults of a job that depend on its kind, its env and its agent."""

import math
from typing import Any

from levelfleet.algorithms.bc.spec import BCSpec
from levelfleet.core.spaces import UNBOUNDED, Spaces
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.jobs.experts.search.spec import SEARCH_FRAME_STACK, SearchSpec
from levelfleet.spec.agents import PARTS, WITH_PARTS, AgentSpec, resolve_agent
from levelfleet.spec.curriculum import resolve_phases, resolve_sampler
from levelfleet.spec.envs import EnvSpec, resolve_env
from levelfleet.spec.networks import resolve_network
from levelfleet.spec.playing import resolve_evaluation

_MICRO_BATCHES = {"nature": 256, "impala": 64}
_DISTILLED_NETWORKS = {"mlp": {"pool": 4, "hidden": 128, "activation": "relu"}}


def with_defaults(written: dict[str, Any], expert: bool) -> dict[str, Any]:
    """A spec's fields, with its sections resolved."""
    env = resolve_env(written.get("env"))
    agent = resolve_agent(written.get("algorithm"), env, expert)
    preset: dict[str, Any] = {
        "name": f"{env.game}-{'experts' if expert else agent.name}",
        "steps": 1_000_000
        if isinstance(agent, BCSpec)
        else 500_000
        if expert
        else env.default_steps,
    }
    searches = isinstance(agent, SearchSpec)
    if searches:
        preset |= {"steps": 100_000_000, "time_limit": 120}
    if searches or (expert and "init_from" in written and isinstance(env, ProcgenSpec)):
        env = resolve_env(written.get("env"), {"frame_stack": SEARCH_FRAME_STACK})
        options = _network_options(env, agent, expert)
        network = resolve_network(written.get("network"), "mlp", options, _DISTILLED_NETWORKS)
    else:
        default, options = _default_network(env, expert), _network_options(env, agent, expert)
        network = resolve_network(written.get("network"), default, options)
    if searches or network.name == "mlp" or "precision" in agent.needs:
        # Telling steps apart by a few pixels takes more digits than bfloat16 has, and a small
        # network gains nothing by it.
        preset["precision"] = "float32"
    resources = written.get("resources", {})
    if isinstance(resources, dict):
        resources = {
            "shard_size": agent.shard_size or _default_shard_size(agent, expert),
            "micro_batch": _MICRO_BATCHES.get(network.name, 128),
        } | resources
    sections: dict[str, Any] = {
        "env": env,
        "algorithm": agent,
        "network": network,
        "resources": resources,
    }
    sections["sampler"] = sampler = resolve_sampler(written.get("sampler"))
    sections["phases"] = resolve_phases(written.get("phases", []), env)
    if "evaluation" in written:
        sections["evaluation"] = resolve_evaluation(written["evaluation"], env, agent.gamma)
    implied = WITH_PARTS[agent.name][1] if agent.name in WITH_PARTS else ""
    added = [part for part in PARTS if getattr(agent, part) and part != implied]
    preset["method"] = "+".join([agent.name, *added, *{sampler.name} - {"uniform"}])
    return preset | written | sections


def _default_network(env: EnvSpec, expert: bool) -> str:
    if not env.has_images:
        return "mlp"
    return "nature" if expert else env.image_network


def _network_options(env: EnvSpec, agent: AgentSpec, expert: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"center": expert}
    if not (expert or env.has_images):
        options["normalize"] = env.is_continuous or bool(env.spaces.fields) or _is_loose(env.spaces)
    if env.is_continuous:
        options["critic"] = "separate"
    needs = (need for need in agent.needs.items() if need[0].startswith("network."))
    return options | {field.removeprefix("network."): value for field, (value, _) in needs}


def _is_loose(spaces: Spaces) -> bool:
    """Wide bounds are often a guess, and say little of the values' size."""
    ends = ((end for each in bounds for end in each) for bounds in spaces.ranges)
    return any(255 < abs(end) < UNBOUNDED for each in ends for end in each)


def _default_shard_size(agent: AgentSpec, expert: bool) -> int:
    """Large enough to batch inference; a train job keeps two shards, so that actors can share."""
    largest = min(32, agent.envs) if expert else min(16, max(agent.envs // 2, 1))
    common = math.gcd(agent.envs, agent.envs_per_update)
    return max(size for size in range(1, largest + 1) if common % size == 0)
