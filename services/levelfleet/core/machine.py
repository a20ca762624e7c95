"""Tells this machine from others."""

import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def machine_id() -> str:
    """The same in all containers of a machine."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return secrets.token_hex(8)
