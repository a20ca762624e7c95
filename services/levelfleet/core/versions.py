"""Which builds of which libraries a result came from."""

import platform
from collections.abc import Sequence
from functools import cache
from importlib import metadata

_tracked = ["levelfleet", "torch", "numpy", "gym3", "minigrid", "ray", "grpcio", "redis"]


def track_versions(libraries: Sequence[str]) -> None:
    """Adds an env family's to those that `library_versions` lists."""
    _tracked.extend(libraries)


def library_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {n: v for n in _tracked if (v := _version(n))}


def build_of(libraries: Sequence[str]) -> str:
    """Those of them that are installed, with their versions."""
    return ", ".join(f"{name} {version}" for name in libraries if (version := _version(name)))


@cache
def _version(name: str) -> str:
    return next((found.version for found in metadata.distributions(name=name)), "")
