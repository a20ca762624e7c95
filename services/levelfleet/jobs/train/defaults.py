"""The defaults of a job that depend on its kind, its env and its agent."""

import math
from collections.abc import Mapping
from typing import Any

from levelfleet.code.names import is_code_name
from levelfleet.core.errors import SpecError
from levelfleet.core.spaces import SMALLEST_GRID, UNBOUNDED, Spaces
from levelfleet.spec import registry
from levelfleet.spec.agents import BaseAgentSpec, agent_section, resolve_agent
from levelfleet.spec.curriculum import resolve_phases, resolve_sampler
from levelfleet.spec.envs import A_JOB_FOR_EACH, EnvSpec, resolve_env
from levelfleet.spec.networks import NetworkSpec, NoNetwork, network_section, resolve_network
from levelfleet.spec.playing import resolve_evaluation
from levelfleet.spec.training import MULTI_GAME


def with_defaults(written: dict[str, Any], expert: bool) -> dict[str, Any]:
    """A spec's fields, with its sections resolved."""
    env = resolve_env(written.get("env"))
    if expert and env.has_several_games:
        raise SpecError(f"env.id: an experts job takes one game; {A_JOB_FOR_EACH}")
    agent, games = _agent(written.get("algorithm"), env, expert), len(env.ids)
    own = agent.job_defaults
    if expert and "init_from" in written:  # it must have the shape of the experts it starts from
        source = agent_section(registry.EXPERT_AGENT)
        shape = source.job_defaults if env.family in source.presets else {}
        own = {key: shape[key] for key in ("env", "network") if key in shape} | own
    if "env" in own:
        env = resolve_env(written.get("env"), own["env"])
    network = _network(written.get("network"), own.get("network"), env, agent, expert)
    if not expert and (tuned := agent.preset_beside(network, env.family)):
        agent = _agent(written.get("algorithm"), env, expert, tuned)
    sampler = resolve_sampler(written.get("sampler"))
    is_tuned = written.get("tuned_by") or written.get("tuned_on")
    preset = {
        "name": f"{env.short_name}-{'experts' if expert else agent.name}",
        "method": "+".join(
            [agent.label, *{sampler.name} - {"uniform"}, *[MULTI_GAME] * (games > 1)]
            + ["tuned"] * bool(is_tuned)
        ),
        "steps": 500_000 if expert else env.default_steps,
        "precision": _needed(agent, "").get("precision", network.default_precision),
    }
    if isinstance(resources := written.get("resources", {}), dict):
        shards = {"shard_size": agent.shard_size or _default_shard_size(agent, expert, games)}
        resources = {
            **shards,
            "micro_batch": network.default_micro_batch,
            "device": "auto" if agent.has_network else "cpu",
            **own.get("resources", {}),
            **(shards if games > 1 else {}),  # an agent's own default knows of no games
            **resources,
        }
    sections = {"env": env, "algorithm": agent, "network": network, "resources": resources}
    sections |= {"sampler": sampler, "phases": resolve_phases(written.get("phases", []), env)}
    if "evaluation" in written:
        sections["evaluation"] = resolve_evaluation(written["evaluation"], env, agent.gamma)
    return preset | own | written | sections


def _agent(
    written: Any, env: EnvSpec, expert: bool, tuned: Mapping[str, Any] = {}
) -> BaseAgentSpec:
    """A preset's number of envs is rounded, so that each game gets as many whole shards."""
    agent, games = resolve_agent(written, env, expert, tuned), len(env.ids)
    given = written if isinstance(written, dict) else {"name": agent.name}
    if games == 1 or "envs" in given or agent.envs % (games * (agent.shard_size or 1)) == 0:
        return agent
    unit = agent.shard_size or (4 if agent.envs > 4 * games else 1)
    each = unit * max(round(agent.envs / games / unit), 1)
    return resolve_agent(given | {"envs": each * games}, env, expert, tuned)


def _network(
    written: Any, default: Any, env: EnvSpec, agent: BaseAgentSpec, expert: bool
) -> NetworkSpec:
    if not agent.has_network:
        if written is not None:
            raise SpecError(f"network: {agent.name} has none; leave it out")
        return NoNetwork()
    options: dict[str, Any] = {"center": expert}
    given = written if isinstance(written, dict) else {"name": written} if written else {}
    spaces, default = env.spaces, default or {"name": _default_name(given, env, expert)}
    name = str(given.get("name", default["name"])).strip().lower()
    is_own = is_code_name(name)
    if is_own and agent.name == registry.EXPERT_AGENT:
        raise SpecError(
            f"network: {agent.name} distils only into built-in ones; use algorithm: ppo"
        )
    if name == "grid" and not any(spaces.grids):
        raise SpecError(f"network: grid needs a grid of {SMALLEST_GRID} cells a side; use mlp")
    # A user's network may take a grid's cells, or a one-hot part, for the codes that they are.
    if not (expert or env.has_images or (is_own and any(spaces.grids))):
        is_mixed = bool(spaces.fields) and not is_own
        options["normalize"] = env.is_continuous or is_mixed or _is_loose(spaces)
    if env.is_continuous:
        options["critic"] = "separate"
    if name in registry.BUILT_IN["networks"]:
        rescaled = {"normalize"} if given.get("center", expert) else set()
        known = network_section(name).model_fields.keys() - rescaled
        options |= {k: v for k, v in agent.network_preset(env.family).items() if k in known}
    options |= _needed(agent, "network.")
    return resolve_network(written, default, options, (spaces, env.frame_stack))


def _default_name(given: dict[str, Any], env: EnvSpec, expert: bool) -> str:
    if env.has_images:
        return "nature" if expert else env.image_network
    means_mlp = given.keys() & {"layers", "activation", "pool"}
    return "grid" if any(env.spaces.grids) and not means_mlp else "mlp"


def _needed(agent: BaseAgentSpec, prefix: str) -> dict[str, Any]:
    """The fields under the prefix that can have only one value."""
    needs = {field: value for field, (value, _) in agent.needs.items() if field.startswith(prefix)}
    return {f.removeprefix(prefix): v for f, v in needs.items() if not isinstance(v, tuple)}


def _is_loose(spaces: Spaces) -> bool:
    """Wide bounds are often a guess, and say little of the values' size."""
    ends = (end for bounds in spaces.ranges for each in bounds for end in each)
    return any(255 < abs(end) < UNBOUNDED for end in ends)


def _default_shard_size(agent: BaseAgentSpec, expert: bool, games: int) -> int:
    """Large enough to batch inference; a train job keeps two shards, so that actors can share."""
    largest = min(32, agent.envs) if expert else min(16, max(agent.envs // 2, 1))
    common = math.gcd(agent.envs // games, agent.envs_per_update)
    return max(size for size in range(1, largest + 1) if common % size == 0)
