"""The policy file: one safetensors file that holds all that is needed to act."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from levelfleet.code.names import HOW_TO_TRUST, acts_by_users_code, is_code_name
from levelfleet.code.running import current, may_import, running, stay_in
from levelfleet.code.snapshot import Snapshot, snapshot_in
from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.policies.actor_critic import ActorCriticPolicy
from levelfleet.policies.policy import Policy
from levelfleet.policies.q_learning import QPolicy
from levelfleet.spec import registry
from levelfleet.spec.agents import BaseAgentSpec, acting_with, agent_names, policy_path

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
    if not is_code_name(agent := header["algorithm"]) and agent not in agent_names(agent):
        raise BadInput(f"it acts through the plug-in agent {agent!r}, which is not installed")
    return registry.implementation(policy_path(header["options"] | {"name": agent}))(header).eval()


def load_policy(
    path: str | os.PathLike[str],
    seed: int | None = None,
    *,
    trust_code: bool = False,
    acting_options: Mapping[str, Any] | None = None,
) -> Policy:
    """Opens a policy file. It needs no cluster. `seed` fixes the actions that it samples.

    A policy with a network or an agent from users' code holds that code. `trust_code` runs it.
    `acting_options` change how it plays, as those of an evaluate job do.
    """
    try:
        data = Path(path).expanduser().read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadInput(f"cannot read the policy {path}: {reason}") from None
    try:
        return policy_from_bytes(data, seed, trust_code, acting_options)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def policy_from_bytes(
    data: bytes,
    seed: int | None = None,
    trust_code: bool | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Policy:
    """By default, its code is trusted only where a job's is running."""
    try:
        header, weights = POLICY_FORMAT.loads(data)
        if changes:
            header["options"] = acting_with(header["options"], changes)
        is_trusted = may_import() if trust_code is None else trust_code
        with _in_its_code(header, is_trusted) as snapshot:
            policy = new_policy(header)
            policy.load_weights(weights)
        policy.code = snapshot
        policy.rng = np.random.default_rng(seed)
        return policy
    except BadInput:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, TaskError) as error:
        raise BadInput(f"its header does not describe its weights ({error})") from None


def stay_in_code_of(policy_file: bytes) -> None:
    """For a process that a job starts for itself."""
    stay_in(snapshot_in(POLICY_FORMAT.loads(policy_file)[0]))


@contextmanager
def _in_its_code(header: dict[str, Any], is_trusted: bool) -> Iterator[Snapshot | None]:
    """Gives the snapshot that it must act in. A job's own serves, if it has the same files."""
    snapshot = snapshot_in(header) if is_trusted else None
    header.get("code", {}).pop("archive", None)
    if not acts_by_users_code(header):
        yield None
        return
    if not is_trusted:
        raise BadInput(f"it acts by its own code, which can do all that you can; {HOW_TO_TRUST}")
    if snapshot and (here := current()) and here.holds(snapshot):
        snapshot = here
    with running(snapshot):
        yield snapshot
