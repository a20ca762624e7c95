"""Commands about this machine: what is wrong with it, and how fast it trains."""

import os
import platform
import shutil
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, NamedTuple

from typer import Exit, Option

from levelfleet.cli.options import AsJson, Cpus, Gpus, HomeDir, Overrides
from levelfleet.cli.output import print_result, say, table, with_notes
from levelfleet.cluster.addresses import LOOPBACK, free_ports
from levelfleet.core.errors import require
from levelfleet.store.home import Home

_REINSTALL = "reinstall: pip install --no-deps -r procgen.txt && pip install -c constraints.txt ."
_ENV_PROBE = (
    "from levelfleet.envs.making import make_env; from levelfleet.spec import envs;"
    "env = envs.resolve_env('{0}/' + next(iter(envs.env_family('{0}').games())));"
    "make_env(env, 1, lambda slot: 0).close(); print(env.build)"
)
# Each runs in a process of its own, since a broken native library can end the process.
_PROBES = {
    "ray": "import ray, ray.dashboard.optional_deps; print(ray.__version__)",
    "grpc": "import grpc, levelfleet.transport.v1.jobs_pb2_grpc; print(grpc.__version__)",
    "torch": "import torch; print(torch.__version__)",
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
    rows = [
        (f.verdict, f.name, f"{f.detail}; to mend: {f.fix}" if f.fix else f.detail)
        for f in findings
    ]
    print_result({"ok": healthy, "checks": [f._asdict() for f in findings]}, table(rows), as_json)
    raise Exit(0 if healthy else 1)


def _libraries() -> Iterator[Finding]:
    from levelfleet.spec import envs, registry

    yield Finding("python", "ok", f"{platform.python_version()} on {platform.machine()}")
    families = {name: _ENV_PROBE.format(name) for name in registry.names("env_families")}
    for name, code in (families | _PROBES).items():
        probe = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        if probe.returncode:
            lines = probe.stderr.strip().splitlines() or [f"exit status {probe.returncode}"]
            hint = envs.family_of(name).install_hint if name in families else None
            yield Finding(name, "error", lines[-1], hint or _REINSTALL)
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
    from levelfleet.cluster.programs import find_redis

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


def benchmark(
    overrides: Overrides = None,
    seconds: Annotated[
        int, Option(min=1, max=86_400, help="How long the job is timed, after its first update.")
    ] = 30,
    cpus: Cpus = None,
    gpus: Gpus = None,
    as_json: AsJson = False,
) -> None:
    """Run PPO on starpilot for about a minute, and print its speed and its bottleneck."""
    require("ray")
    from levelfleet.client.benchmark import run_benchmark

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its home is removed
    found = run_benchmark(overrides or (), cpus, gpus, seconds, say)
    workers = Counter((worker.role, worker.device or "a GPU") for worker in found.workers)
    devices = (f"{n} {role}{'s' * (n > 1)} on {device}" for (role, device), n in workers.items())
    timed = f"over {found.updates} update{'s' * (found.updates > 1)} in {found.seconds:.0f} s"
    limit = f"{found.simulator_steps_per_second:,.0f} steps/s bare on all {found.cpus} cores"
    minutes = found.seconds_for_25m_steps / 60
    rows = [
        ("job", f"{found.algorithm} on {found.env}, with the {found.network} network"),
        ("machine", ", ".join([f"{found.cpus} cores", *(found.gpus or ["no GPU"])])),
        ("devices", ", ".join(devices) or None),
        ("speed", f"{found.steps_per_second:,.0f} steps/s, {timed}"),
        ("simulator", f"{limit}; the job reaches {found.simulator_share:.1%} of that"),
        ("25M steps", f"{minutes:.1f} minutes" if minutes < 120 else f"{minutes / 60:.1f} hours"),
        ("bottleneck", f"{found.bottleneck}; to go faster, {found.advice}"),
    ]
    print_result(asdict(found), with_notes(table(rows), found.notes), as_json)
