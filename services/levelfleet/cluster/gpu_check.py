"""Makes sure that torch can use this machine's GPUs, and else says why not and what mends it."""

import json
import os
import shlex
import subprocess
import sys
from typing import Any

from levelfleet.core import gpus
from levelfleet.core.errors import BadInput
from levelfleet.core.gpus import Card

# With -m, a file of the user's such as random.py could shadow a module.
_PROBE = "import sys; sys.path.pop(0); from levelfleet.cluster.gpu_probe import main; main()"
_PROBE_SECONDS = 120
_MOST_GPUS = 64
# The architectures of each CUDA build, for a torch that does not list its own.
_BUILDS = {"12.6": [50, 60, 70, 75, 80, 86, 90], "12.8": [75, 80, 86, 90, 100, 120]}
_OLDEST_DRIVERS = {12: 525, 13: 580}
_SEE_DRIVER = "install NVIDIA's driver, so that nvidia-smi lists the card (in Docker: --gpus all)"


class UnusableGpu(BadInput):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}\nto mend it: {fix}\nto go on with CPUs alone: --gpus 0")
        self.cause, self.fix = cause, fix


def claim_gpus(wanted: int | None) -> int:
    """Checks the GPUs of the node that this process is about to start, and counts them."""
    # The first job is placed before any worker has looked at them, and takes the first.
    cards = sorted(usable_gpus(wanted), key=lambda card: -gpus.read(card).free_bytes)
    gpus.offer(cards)
    return len(cards)


def gpu_warning() -> str | None:
    """For a run without a cluster: why this machine's GPU would go unused."""
    try:
        usable_gpus(1 if gpus.has_card() else 0)
    except UnusableGpu as error:
        return f"{error.cause}; to mend it: {error.fix}"
    return None


def usable_gpus(wanted: int | None = None) -> list[Card]:
    """So many, or all. Each has run a kernel. Where none is asked for or seen, nothing is run."""
    if wanted == 0 or (wanted is None and not gpus.has_card()):
        return []
    found = _probe(wanted or _MOST_GPUS)
    if "error" in found:
        raise _diagnose(found)
    if (count := len(found["cards"])) < (wanted or 1):
        cause = f"{wanted or 1} GPUs are asked for, but torch finds {count} here"
        raise UnusableGpu(cause, f"use --gpus {count}, or check CUDA_VISIBLE_DEVICES")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = listed.split(",") if listed else map(str, range(count))
    return [Card(e.strip(), *card) for e, card in zip(entries, found["cards"], strict=False)]


def _probe(most: int) -> dict[str, Any]:
    command, fix = [sys.executable, "-c", _PROBE, str(most)], "check the driver with nvidia-smi"
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise UnusableGpu(f"the GPU gave torch no answer in {_PROBE_SECONDS} s", fix) from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = f"torch crashed as it tried the GPU: {lines[-1]}"
        raise UnusableGpu(cause, f"{fix}, and reinstall torch")
    return json.loads(done.stdout.splitlines()[-1])


def _diagnose(found: dict[str, Any]) -> UnusableGpu:
    torch, error, driver = f"torch {found['torch']}", found["error"], gpus.driver_cuda()
    capability = found.get("capability") or gpus.first_capability()
    install = _install(found, driver, capability)
    if gpus.needs_reboot():
        return UnusableGpu("NVIDIA's driver was upgraded, and the old one still runs", "reboot")
    if not gpus.has_card() and not found.get("capability"):
        cause, fix = "a GPU is asked for, but no NVIDIA driver shows one here", _SEE_DRIVER
        if driver and "CUDA_VISIBLE_DEVICES" in os.environ:
            cause, fix = "CUDA_VISIBLE_DEVICES hides every GPU", "unset CUDA_VISIBLE_DEVICES"
        if found["is_cpu_build"]:
            cause, fix = f"{cause}, and {torch} is built without CUDA", f"{fix}; then {install}"
        return UnusableGpu(cause, fix)
    if found["is_cpu_build"]:
        return UnusableGpu(f"{torch} is built without CUDA, so it cannot use the GPU", install)
    if driver and found["cuda"] and driver[0] < _version(found["cuda"])[0]:
        needs = f"{torch} needs CUDA {found['cuda']}, and it has {driver[0]}.{driver[1]}"
        return UnusableGpu(f"NVIDIA's driver is too old: {needs}", install)
    if capability and ("no kernel image" in error or "ARCH_MISMATCH" in error):
        card = f"whose compute capability is {capability[0]}.{capability[1]}"
        return UnusableGpu(f"{torch} has no kernels for this GPU, {card}", install)
    fix = "check the card with nvidia-smi, or leave it out of CUDA_VISIBLE_DEVICES"
    return UnusableGpu(f"{torch} cannot use the GPU: {error}", fix)


def _install(
    found: dict[str, Any], driver: tuple[int, int] | None, capability: tuple[int, int] | None
) -> str:
    """How to get the build of this torch that suits both the driver and the card."""
    major, minor = capability or (8, 0)
    builds = sorted(
        _version(cuda)
        for cuda, architectures in (found["builds"] or _BUILDS).items()
        if any(each // 10 == major and each % 10 <= minor for each in architectures)
    )
    if not builds:
        return "no build of this torch supports the card; see https://pytorch.org/get-started"
    # A driver also runs the later builds of its major version.
    build = max((each for each in builds if driver and each <= driver), default=builds[0])
    tag, version = "cu{}{}".format(*build), found["torch"].partition("+")[0]
    command = f"{shlex.quote(sys.executable)} -m pip install torch=={version}+{tag}"
    command += f" --index-url https://download.pytorch.org/whl/{tag}"
    if driver and driver[0] < build[0]:
        oldest = _OLDEST_DRIVERS.get(build[0], f"one with CUDA {build[0]}")
        return f"upgrade NVIDIA's driver to {oldest} or later; then {command}"
    return command


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")[:2]))
