"""Cores and memory that the Compose stack takes while it has no job, by its containers' cgroups.

It needs a Docker engine, and the image of `make image`.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.cells import Cells
from tests.compose.stack import Stack, docker

# Each container sees its own cgroup, in either version. Health checks are counted in it.
_READ = (
    "cd /sys/fs/cgroup; cat cpu.stat memory.stat 2>/dev/null"
    " || { echo usage_nsec $(cat cpuacct/cpuacct.usage); cat memory/memory.stat; }"
)
# Workers load Procgen once they have been left idle.
_SETTLE_SECONDS = 120
_SECONDS = 120


def read(container: str) -> tuple[float, float, float]:
    """The time, its CPU seconds, and its memory in GB without cached files."""
    stats = dict(map(str.split, docker("exec", container, "sh", "-c", _READ).splitlines()))
    cpu = (
        float(stats["usage_nsec"]) / 1e9
        if "usage_nsec" in stats
        else float(stats["usage_usec"]) / 1e6
    )
    return (
        time.monotonic(),
        cpu,
        (int(stats.get("anon") or stats["rss"]) + int(stats["shmem"])) / 1e9,
    )


def idle_use(stack: Stack) -> dict[str, dict[str, float]]:
    names = [each["Name"].lstrip("/") for each in stack.containers()]
    time.sleep(_SETTLE_SECONDS)
    before = {name: read(name) for name in names}
    time.sleep(_SECONDS)
    found = {}
    for name, (began, used, _) in before.items():
        now, cpu, memory = read(name)
        found[name.removeprefix(f"{stack.name}-")] = {
            "cores": (cpu - used) / (now - began),
            "gb": memory,
        }
    return found


def measure(image: str) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        stack = Stack(Path(folder), LEVELFLEET_IMAGE=image)
        try:
            stack.up()
            return idle_use(stack)
        finally:
            stack.remove()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default="levelfleet:test")
    image = parser.parse_args().image
    found = Cells("idle_stack").get("default", lambda: measure(image))
    total = {kind: sum(each[kind] for each in found.values()) for kind in ("cores", "gb")}
    for name, each in (found | {"all": total}).items():
        print(f"{name:16} {each['cores']:.4f} cores  {each['gb']:.2f} GB")


if __name__ == "__main__":
    main()
