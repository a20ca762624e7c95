"""Which builds of which libraries a result came from."""

import platform
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import metadata

_tracked = [
    "levelfleet", "torch", "numpy", "scikit-learn", "gym3", "minigrid", "ray", "grpcio", "redis",
]  # fmt: skip


def track_versions(libraries: Sequence[str]) -> None:
    """Adds an env family's to those that `library_versions` lists."""
    _tracked.extend(libraries)


def library_versions(modules: Iterable[str] = ()) -> dict[str, str]:
    """With those of plug-ins, and of the packages that provide these top-level modules."""
    names = [*_tracked, *_plug_ins(), *(name for module in modules for name in _providers(module))]
    return {"python": platform.python_version()} | {n: v for n in names if (v := _version(n))}


def build_of(libraries: Sequence[str]) -> str:
    """Those of them that are installed, with their versions."""
    return ", ".join(f"{name} {version}" for name in libraries if (version := _version(name)))


@cache
def _version(name: str) -> str:
    return next((found.version for found in metadata.distributions(name=name)), "")


@cache
def _plug_ins() -> list[str]:
    def adds_to_us(found: metadata.Distribution) -> bool:
        return any(point.group.startswith("levelfleet.") for point in found.entry_points)

    return [found.name for found in metadata.distributions() if adds_to_us(found)]


@cache
def packages_by_module() -> dict[str, set[str]]:
    """Python 3.10's `packages_distributions` misses every wheel without a top_level.txt."""
    packages = defaultdict(set)
    for found in metadata.distributions():
        declared = (found.read_text("top_level.txt") or "").split()
        for module in declared or {file.parts[0].split(".")[0] for file in found.files or ()}:
            packages[module].add(found.name)
    return dict(packages)


def _providers(module: str) -> Iterable[str]:
    """Most packages are called as their module is. Finding the others takes a second."""
    return [module] if _version(module) else sorted(packages_by_module().get(module, ()))
