"""How much memory this process, and those that it starts, may ever take."""

import math
import resource
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_RESOURCES = ("levelfleet_memory_mb", "levelfleet_process_mb")
_NO_LIMIT = 1e17


class MemoryLimits(NamedTuple):
    """Bytes. What other programs hold is not taken off, since they may end."""

    total: float = math.inf
    """The machine's memory, or the cap of a container, a Slurm job or a systemd unit."""
    process: float = math.inf
    """What `ulimit -v` and `ulimit -d` leave each process."""

    def as_resources(self) -> dict[str, int]:
        """For a Ray node to declare, in megabytes."""
        named = zip(_RESOURCES, self, strict=True)
        return {name: int(limit / 1e6) for name, limit in named if limit < _NO_LIMIT}

    @classmethod
    def of_resources(cls, resources: Mapping[str, float]) -> "MemoryLimits":
        return cls(*(1e6 * resources.get(name, math.inf) for name in _RESOURCES))


def memory_limits() -> MemoryLimits:
    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return MemoryLimits(
        min([psutil.virtual_memory().total, *_cgroup_caps()]),
        min((cap for cap in caps if cap != resource.RLIM_INFINITY), default=math.inf),
    )


def _cgroup_caps() -> Iterator[int]:
    """Those of its own group and of each above it, in both versions of cgroups."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # none, or "max"
                    yield int((_GROUPS / controller / folder / name).read_text())
