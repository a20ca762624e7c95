"""`levelfleet doctor`: checks this machine, and says how to mend what is wrong."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from typer import Exit

from levelfleet.cli.options import AsJson, HomeDir
from levelfleet.cli.output import print_json, print_table

_REINSTALL = "reinstall: pip install -c constraints.txt ."
_ENV_PROBE = (
    "from levelfleet.envs.making import make_env; from levelfleet.spec import envs;"
    "env = envs.resolve_env('{0}/' + next(iter(envs.env_family('{0}').games())));"
    "make_env(env, 1, lambda slot: 0).close(); print(env.build)"
)
# Each runs in a process of its own, since a broken native library can end the process.
_PROBES = {
    "ray": ("import ray, ray.dashboard.optional_deps; print(ray.__version__)", _REINSTALL),
    "grpc": (
        "import grpc, levelfleet.transport.v1.jobs_pb2_grpc; print(grpc.__version__)",
        _REINSTALL,
    ),
    "torch": ("import torch; print(torch.__version__)", _REINSTALL),
}


class Finding(NamedTuple):
    name: str
    verdict: str
    """ok, warning or error"""
    detail: str
    fix: str | None = None


def doctor(home: HomeDir = None, as_json: AsJson = False) -> None:
    """Check libraries, Redis, GPU and ports, and say how to mend each."""
    findings = [*_libraries(), *_machine(home)]
    healthy = all(finding.verdict != "error" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "checks": [finding._asdict() for finding in findings]})
    else:
        print_table(
            [
                (f.verdict, f.name, f.detail + (f"; to mend: {f.fix}" if f.fix else ""))
                for f in findings
            ]
        )
    raise Exit(0 if healthy else 1)


def _libraries() -> Iterator[Finding]:
    yield Finding("python", "ok", f"{platform.python_version()} on {platform.machine()}")
    from levelfleet.spec import envs, registry

    families = {
        name: (_ENV_PROBE.format(name), envs.family_of(name).install_hint or _REINSTALL)
        for name in registry.names("env_families")
    }
    for name, (code, fix) in (families | _PROBES).items():
        probe = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        if probe.returncode:
            lines = probe.stderr.strip().splitlines() or [f"exit status {probe.returncode}"]
            yield Finding(name, "error", lines[-1], fix)
            continue
        yield Finding(name, "ok", probe.stdout.strip())
        if name == "torch":
            yield _gpu()


def _gpu() -> Finding:
    from levelfleet.cluster.gpu_check import UnusableGpu, usable_gpus

    try:
        names = [card.name for card in usable_gpus()]
    except UnusableGpu as error:
        return Finding("gpu", "error", error.cause, error.fix)
    return Finding("gpu", "ok", ", ".join(names) or "none; jobs will use the CPU")


def _machine(home: str | None) -> Iterator[Finding]:
    from levelfleet.cluster.addresses import LOOPBACK, free_ports
    from levelfleet.cluster.programs import find_redis
    from levelfleet.store.home import Home

    if path := find_redis():
        yield Finding("redis", "ok", path)
    else:
        detail = "redis-server is missing, so weights pass through files on one machine only"
        yield Finding("redis", "warning", detail, "apt-get install redis-server")

    folder = Home(home)
    try:
        free_ports(LOOPBACK, 5)
        running = folder.cluster()
        in_use = f"; this home's cluster is at {running.address}" if running else ""
        yield Finding("ports", "ok", f"clusters pick free ports on loopback{in_use}")
    except OSError as error:
        fix = "bring the loopback interface up: ip link set lo up"
        yield Finding("ports", "error", f"cannot listen on {LOOPBACK}: {error.strerror}", fix)

    existing = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    gigabytes = shutil.disk_usage(existing).free / 1e9
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        yield Finding("home", "error", f"cannot write in {existing}", "choose another --home")
    elif gigabytes < 1:
        yield Finding("home", "warning", f"{gigabytes:.1f} GB free", "make room, or move --home")
    else:
        yield Finding("home", "ok", f"{folder.path}, {gigabytes:.0f} GB free")
