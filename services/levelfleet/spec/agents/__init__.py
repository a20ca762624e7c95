"""The `algorithm` section: which agents there are, and what each name stands for."""

from typing import Any

from levelfleet import plugins
from levelfleet.spec.agents.across_levels import ESSpec, ReptileSpec
from levelfleet.spec.agents.base import PARTS, AgentSpec
from levelfleet.spec.agents.from_experts import BCSpec, SearchSpec
from levelfleet.spec.agents.policy_gradients import (
    A2CSpec,
    APPOSpec,
    DAACSpec,
    ImpalaSpec,
    PPGSpec,
    PPOSpec,
    TRPOSpec,
)
from levelfleet.spec.agents.rllib import RLLIB_AGENTS
from levelfleet.spec.agents.value_based import DQNSpec
from levelfleet.spec.envs import EnvSpec, ProcgenSpec
from levelfleet.spec.values import blame, check, choose, switched

__all__ = [
    "AGENTS", "PARTS", "WITH_PARTS", "A2CSpec", "APPOSpec", "AgentSpec", "BCSpec", "DAACSpec",
    "DQNSpec", "ESSpec", "ImpalaSpec", "PPGSpec", "PPOSpec", "ReptileSpec", "SearchSpec",
    "TRPOSpec", "agent_names", "agent_section", "resolve_agent",
]  # fmt: skip

AGENTS: dict[str, type[AgentSpec]] = {
    "ppo": PPOSpec,
    "appo": APPOSpec,
    "impala": ImpalaSpec,
    "a2c": A2CSpec,
    "trpo": TRPOSpec,
    "ppg": PPGSpec,
    "daac": DAACSpec,
    "dqn": DQNSpec,
    "reptile": ReptileSpec,
    "es": ESSpec,
    "bc": BCSpec,
    "search": SearchSpec,
}
_CLIPS = {"window": 10, "clips": 32}
WITH_PARTS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "ppo_pse": ("ppo", "pse", {}),
    "ppo_rnd": ("ppo", "rnd", {}),
    "ppo_diayn": ("ppo", "diayn", {}),
    "ppo_curl": ("ppo", "curl", {}),
    "ppo_ctrl": ("ppo", "clustering", _CLIPS | {"predict": "next_cluster", "iterations": 1}),
    "ppo_goal": ("ppo", "clustering", {"window": 2, "predict": "nearest"}),
    "ppo_bisimulation": ("ppo", "bisimulation", {}),
    "ppg_ssl": (
        "daac", "clustering", _CLIPS | {"mixing": "convolution", "weight": {"start": 0.1, "end": 0}}
    ),
    "ppg_cluster": ("daac", "clustering", {}),
    "drac": ("ppo", "drac", {}),
}  # fmt: skip
"""Names that stand for an agent, one of its parts, and that part's options."""


def agent_names(wanted: object = None) -> list[str]:
    return plugins.names("agents", AGENTS | WITH_PARTS | RLLIB_AGENTS, wanted)


def agent_section(name: str) -> type[AgentSpec]:
    name = WITH_PARTS[name][0] if name in WITH_PARTS else name
    return (AGENTS | RLLIB_AGENTS).get(name) or plugins.section("agents", name, AgentSpec)


def resolve_agent(written: Any, env: EnvSpec, expert: bool) -> AgentSpec:
    if not isinstance(written, dict):
        written = {} if written is None else {"name": written}
    obstacle = _obstacle_to_search(env, expert)
    with blame("algorithm.name"):
        name = written.get("name", "ppo" if obstacle else "search")
        name = choose(name, agent_names(name), "agent")
        section = agent_section(name)
        if obstacle and section is SearchSpec:
            raise ValueError(f"search {obstacle}; use ppo")
        if env.family not in section.presets:
            raise ValueError(f"{name} has no preset for {env.family} envs")
    fields = section.preset(env, expert, written) | written | {"name": name}
    for part in (*PARTS, "macros"):
        if part in fields:
            fields[part] = switched(fields[part])
    if name in WITH_PARTS:
        _, part, options = WITH_PARTS[name]
        if isinstance(changes := fields.get(part, {}), dict):
            fields[part] = options | changes
    return check(section, fields, "algorithm")


def _obstacle_to_search(env: EnvSpec, expert: bool) -> str | None:
    if not expert:
        return "works on one level at a time, so it needs kind: experts"
    if not isinstance(env, ProcgenSpec):
        return "needs Procgen's saved states"
    if env.use_generated_assets:
        return "needs saved states, which Procgen cannot make with use_generated_assets"
    return None
