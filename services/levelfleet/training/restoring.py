"""Finds the checkpoint, or else the policy, from which a task goes on."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.core.formats.tensors import Arrays, DamagedFile
from levelfleet.core.records import Records


class _State(Protocol):
    @property
    def env_build(self) -> str: ...


_StateT = TypeVar("_StateT", bound=_State)


def newest_checkpoint(
    records: Records, load: Callable[[bytes], _StateT], env_build: str
) -> _StateT | None:
    """The newest that is whole, or None if there is none. `begin` refuses to start over."""
    for steps in records.checkpoint_steps():
        try:
            state = load(records.read_checkpoint(steps))
        except DamagedFile as error:
            records.log("warning", f"skipped the checkpoint of step {steps:,}: {error}")
            continue
        except BadInput as error:
            raise TaskError(f"cannot open the checkpoint of step {steps:,}: {error}") from None
        if state.env_build != env_build:
            raise TaskError(
                f"this job began on {state.env_build}, and cannot go on with {env_build}: "
                "builds differ in what they draw and save"
            )
        records.log("info", f"restored the checkpoint of step {steps:,}")
        return state
    return None


def start_from_initial_policy(records: Records, load: Callable[[Arrays], None]) -> bool:
    """Whether the task has one."""
    if policy := records.initial_policy():
        try:
            load(POLICY_FORMAT.loads(policy)[1])
        except (BadInput, RuntimeError) as error:
            raise TaskError(f"cannot open the policy to start from: {error}") from None
    return bool(policy)
