"""The command and environment of each program in a cluster."""

import hashlib
import hmac
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from site import getuserbase

from levelfleet.cluster.addresses import LOOPBACK, accepts, free_ports, is_loopback, port_of
from levelfleet.cluster.supervisor import Program
from levelfleet.coordinator.mirrors import user_surroundings
from levelfleet.coordinator.scheduling.machines import Machine
from levelfleet.coordinator.scheduling.pool import role_resource
from levelfleet.core.files import write_atomically
from levelfleet.core.memory_limits import memory_limits
from levelfleet.core.settings import Settings
from levelfleet.transport.rpc import host_of

# What is left of a Unix socket's 107 bytes once Ray has added its own folders.
_MAX_TEMP_PATH = 20
ALLOCATOR_SETTINGS = {
    # glibc would otherwise hand each micro-batch's buffers back to the kernel, page by page.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 1024 * 1024),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 1024 * 1024),
}
# Ray only starts a worker now and then, so its timers need not run as for a stream of tasks.
_CALM_RAY_SETTINGS = {
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "10000",
    "RAY_object_manager_timer_freq_ms": "5000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_task_events_report_interval_ms": "30000",
    "RAY_report_worker_backlog_interval_ms": "60000",
    "RAY_core_worker_internal_heartbeat_ms": "10000",
    "RAY_free_objects_period_milliseconds": "10000",
    "RAY_kill_idle_workers_interval_ms": "5000",
    "RAY_local_fs_monitor_interval_ms": "10000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_debug_dump_period_milliseconds": "60000",
    "RAY_metrics_report_interval_ms": "30000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "0",
    "RAY_io_context_monitor_probe_interval_ms": "10000",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    "RAY_event_stats": "0",
    "RAY_ray_events_report_interval_ms": "30000",
    "RAY_task_events_gc_job_summary_interval_ms": "180000",
    # Each of Ray's polling threads wakes four times a second, and no objects pass between nodes.
    "RAY_object_manager_rpc_threads_num": "1",
    "RAY_gcs_server_rpc_server_thread_num": "1",
    "RAY_gcs_server_rpc_client_thread_num": "1",
    # Any message or timer wakes gRPC's threads for seconds. Health checks find lost nodes first.
    "RAY_grpc_keepalive_time_ms": "120000",
    "GRPC_CLIENT_CHANNEL_BACKUP_POLL_INTERVAL_MS": "60000",
    # These two are for the dashboard's agent on each node.
    "REPORTER_UPDATE_INTERVAL_MS": "15000",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "30",
}
# Unrolls and weights travel outside Ray, so its object store can be the smallest it allows.
_OBJECT_STORE_BYTES = 80 * 1024 * 1024
_MOST_LOG_BYTES = 10 * 1024 * 1024


@dataclass(frozen=True)
class Site:
    """What the programs on one machine share."""

    host: str
    """The IP address by which the rest of the cluster knows this machine."""
    token: str
    scratch: Path
    """A private folder with a short path: Ray puts Unix sockets in it."""
    roles: Sequence[str] = ()
    cpus: int | None = None
    gpus: int | None = None
    logs: Path | None = None
    """Where Ray's logs outlast the scratch folder, unless $LEVELFLEET_RAY_LOGS says."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    base = tempfile.gettempdir()
    base = base if len(base.encode()) <= _MAX_TEMP_PATH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="lf-", dir=base, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def offline_ray_environment(scratch: Path, loopback: bool) -> dict[str, str]:
    """Settings under which Ray contacts nothing but its own cluster.

    A head probes cloud-metadata addresses unless its HOME has a bootstrap config, and reports that
    usage reports are off unless their URL leads nowhere.
    """
    home = scratch / "home"
    write_atomically(home / "ray_bootstrap_config.yaml", b"{}\n", durable=False)
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if loopback else "1",
    }


def _environment(site: Site) -> dict[str, str]:
    settings, token_file = Settings.from_environment(), site.scratch / "token"
    write_atomically(token_file, site.token.encode(), mode=0o600, durable=False)
    dropped = ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "LEVELFLEET_TOKEN", "LEVELFLEET_REDIS_URL")
    inherited = {
        # Programs run in another folder, where relative paths would break.
        name: str(Path(value).resolve()) if name.startswith("LEVELFLEET_TLS_") and value else value
        for name, value in os.environ.items()
        if name not in dropped and not name.lower().endswith("_proxy")
    }
    return {
        **inherited,
        **offline_ray_environment(site.scratch, is_loopback(site.host)),
        "PATH": f"{os.environ.get('PATH', '')}{os.pathsep}{os.defpath}",  # Ray needs bash
        "PYTHONUSERBASE": getuserbase(),  # packages under the real HOME
        "PYTHONUNBUFFERED": "1",
        "LEVELFLEET_TOKEN_FILE": str(token_file),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token_file),
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        # A node's first workers wait for the fork server's imports.
        "RAY_worker_register_timeout_seconds": str(math.ceil(settings.start_timeout)),
        # Ray would take over a minute to give up on a lost node, or on a lost head.
        "RAY_health_check_period_ms": str(round(1000 * settings.worker_timeout / 3)),
        "RAY_health_check_timeout_ms": str(round(1000 * settings.worker_timeout / 2)),
        "RAY_health_check_failure_threshold": "2",
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(math.ceil(settings.head_timeout)),
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # actors share GPUs that Ray gave to learners
        "DASHBOARD_METRIC_PORT": "0",
        "RAY_ROTATION_MAX_BYTES": str(_MOST_LOG_BYTES),
        "RAY_ROTATION_BACKUP_COUNT": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        **_CALM_RAY_SETTINGS,
        **ALLOCATOR_SETTINGS,
        # Each arena keeps what was freed in it, and glibc would make eight for each core.
        "MALLOC_ARENA_MAX": str(2 * usable_cpus() + 2),
    }


def redis_password(token: str) -> str:
    return hmac.new(token.encode(), b"redis", hashlib.sha256).hexdigest()


def redis_url(address: str, token: str) -> str:
    return f"redis://:{redis_password(token)}@{address}"


def find_redis() -> str | None:
    path = f"{os.environ.get('PATH', '')}{os.pathsep}{Path(sys.executable).parent}"
    return shutil.which("redis-server", path=path)


def redis_server(site: Site, executable: str, port: int) -> Program:
    config = site.scratch / "redis.conf"
    lines = (
        f"bind {site.host}",
        f"port {port}",
        f"requirepass {redis_password(site.token)}",
        "hz 1",
        'save ""',  # learners publish lost weights again
    )
    write_atomically(config, "\n".join(lines).encode(), mode=0o600, durable=False)
    is_ready = partial(accepts, f"{site.host}:{port}")
    return Program("redis", [executable, str(config)], _environment(site), is_ready)


def ray_head(site: Site, port: int, dashboard: str) -> Program:
    options = {
        "gcs_server_port": port,
        "dashboard_host": host_of(dashboard),
        "dashboard_port": port_of(dashboard),
        "no_monitor": True,
    }
    return _ray(site, options)


def ray_node(site: Site, head: str) -> Program:
    return _ray(site, {"gcs_address": head}, head)


def _ray(site: Site, options: Mapping[str, object], head: str | None = None) -> Program:
    (node_port,) = free_ports(site.host, 1)
    limits = memory_limits().as_resources() if site.roles else {}
    logs = os.environ.get("LEVELFLEET_RAY_LOGS") or site.logs
    part = "-".join(site.roles) or ("coordinator" if head else "head")
    options = {
        **options,
        "logs": logs and (str(Path(logs).resolve()), f"{part}-{site.host}"),
        "node_ip_address": site.host,
        "node_name": site.host,
        "node_manager_port": node_port,
        "temp_dir": str(site.scratch / "ray"),
        "num_cpus": (site.cpus or usable_cpus()) if site.roles else 0,
        "num_gpus": site.gpus if site.roles else 0,
        "resources": {role_resource(role): 1 for role in site.roles} | limits,
        "labels": Machine.here().as_labels(),
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_log_monitor": False,  # it only copies workers' output to drivers
        # Port 0 lets clusters share a machine.
        "min_worker_port": 0,
        "max_worker_port": 0,
    }
    return Program(
        "ray",
        [sys.executable, "-m", "levelfleet.cluster.ray_node", json.dumps(options)],
        _environment(site),
        is_ready=lambda: accepts(f"{site.host}:{node_port}"),
        can_start=lambda: head is None or accepts(head),
        vital_parts=("raylet",) if head else ("gcs_server", "raylet"),
    )


def coordinator(
    site: Site,
    home: Path,
    *,
    port: int,
    name: str,
    ray_address: str,
    weights_url: str,
    page: str,
    dashboard: str,
    also_on_loopback: bool = False,
) -> Program:
    """`name` is how workers address it, and so what its certificate must say."""
    listen = f"{site.host}:{port}"
    arguments = [str(home), listen, f"{name}:{port}", ray_address, page, dashboard]
    if also_on_loopback and not is_loopback(site.host):
        arguments.append(f"{LOOPBACK}:{port}")
    # Its metrics are the jobs' own, so they stay fresher than Ray's.
    own = {"LEVELFLEET_WEIGHTS_URL": weights_url, "RAY_metrics_report_interval_ms": "10000"}
    return Program(
        "coordinator",
        [sys.executable, "-m", "levelfleet.cluster.coordinator", *arguments],
        _environment(site) | user_surroundings() | own,
        is_ready=lambda: accepts(listen),
        needs="ray",
        stop_seconds=2 * Settings.from_environment().stop_timeout + 3,
    )


def usable_cpus() -> int:
    """The cores that affinity and a container's quota leave us."""
    cpus = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, max(quota // period, 1))
    return cpus
