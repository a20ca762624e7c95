"""Which builds of which libraries a result came from."""

import platform
from collections.abc import Sequence
from functools import cache
from importlib import metadata

_LIBRARIES = (
    "levelfleet", "torch", "numpy", "procgen", "procgen-mirror", "gym3", "ale-py", "gymnasium",
    "minigrid", "ray", "grpcio", "redis",
)  # fmt: skip


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def build_of(libraries: Sequence[str]) -> str:
    """Those of them that are installed, with their versions."""
    return ", ".join(filter(None, map(_named_version, libraries)))


@cache
def _named_version(name: str) -> str:
    return next((f"{name} {found.version}" for found in metadata.distributions(name=name)), "")
