"""Which builds of which libraries a result came from."""

import platform
from functools import cache
from importlib import metadata

_LIBRARIES = (
    "levelfleet", "torch", "numpy", "procgen", "procgen-mirror", "gym3", "ale-py", "gymnasium",
    "minigrid", "ray", "grpcio", "redis",
)  # fmt: skip
HOW_TO_GET_A_BUILD = "Python 3.10 installs procgen, and later ones procgen-mirror"
_ENV_LIBRARIES = {
    "procgen": ("procgen", "procgen-mirror"),
    "atari": ("ale-py",),
    "gym": ("gymnasium",),
}


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def env_build(family: str) -> str:
    """Names the simulator's build. Procgen's two builds draw some games differently."""
    versions = library_versions()
    return ", ".join(f"{n} {versions[n]}" for n in _ENV_LIBRARIES[family] if n in versions)
