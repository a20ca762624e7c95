"""Writes a copy of a policy file where a user wants it."""

import os
from pathlib import Path

from levelfleet.core.errors import BadInput
from levelfleet.core.files import output_writer
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.core.formats.tensors import DamagedFile, check_whole


def write_policy(path: Path, policy: bytes, source: str) -> None:
    """It may replace a policy, but not recordings or other weights, which have the same suffix."""
    try:
        check_whole(policy)
    except DamagedFile as error:
        raise DamagedFile(f"the policy of {source} is {error}") from None
    with output_writer(path) as file:
        is_taken = os.path.isfile(path) and path.stat().st_size  # noqa: PTH113 (it never raises)
        if is_taken and not POLICY_FORMAT.is_format_of(path.read_bytes()):
            raise BadInput(f"{path} holds something other than a policy; choose another name")
        file.write(policy)
