"""The policy file: one safetensors file that holds all that is needed to act."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.policies.actor_critic import ActorCriticPolicy
from levelfleet.policies.policy import Policy
from levelfleet.policies.q_learning import QPolicy
from levelfleet.spec import registry
from levelfleet.spec.agents import BaseAgentSpec, agent_names, agent_section

# A file names one of these or its agent, and never a module to import.
_BUILT_IN: dict[str, type[Policy]] = {"actor_critic": ActorCriticPolicy, "q": QPolicy}
_OWN = "own"


def policy_kind(agent: BaseAgentSpec) -> str:
    """What a header says under `policy`."""
    kind = registry.implementation(agent.policy)
    return next((name for name, built_in in _BUILT_IN.items() if kind is built_in), _OWN)


def new_policy(header: dict[str, Any]) -> Policy:
    """In eval mode, and yet to be given its weights."""
    # The files of the first release do not say which kind they are.
    is_q = header["heads"]["is_greedy"] and "dueling" in header["options"]
    kind = header.get("policy") or ("q" if is_q else "actor_critic")
    if kind != _OWN:
        return _BUILT_IN[kind](header).eval()
    if (agent := header["algorithm"]) not in agent_names(agent):
        raise BadInput(f"it acts through the plug-in agent {agent!r}, which is not installed")
    return registry.implementation(agent_section(agent).policy)(header).eval()


def load_policy(path: str | os.PathLike[str], seed: int | None = None) -> Policy:
    """Opens a policy file. It needs no cluster. `seed` fixes the actions that it samples."""
    try:
        data = Path(path).expanduser().read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadInput(f"cannot read the policy {path}: {reason}") from None
    try:
        return policy_from_bytes(data, seed)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def policy_from_bytes(data: bytes, seed: int | None = None) -> Policy:
    try:
        header, weights = POLICY_FORMAT.loads(data)
        policy = new_policy(header)
        policy.load_weights(weights)
        policy.rng = np.random.default_rng(seed)
        return policy
    except BadInput:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, TaskError) as error:
        raise BadInput(f"its header does not describe its weights ({error})") from None
