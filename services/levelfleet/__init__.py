"""Levelfleet: a distributed actor-learner service for Procgen and Atari."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from levelfleet.errors import BadInput, ClusterError, JobFailed, LevelfleetError, SpecError

if TYPE_CHECKING:
    from levelfleet.client.client import Client, Job
    from levelfleet.client.results import Expert, JobStatus, LogLine, Phase, Profile, Worker
    from levelfleet.client.serial import run_serial
    from levelfleet.networks.policy import Policy, load_policy
    from levelfleet.spec import JobSpec, load_spec

__all__ = [
    "BadInput",
    "Client",
    "ClusterError",
    "Expert",
    "Job",
    "JobFailed",
    "JobSpec",
    "JobStatus",
    "LevelfleetError",
    "LogLine",
    "Phase",
    "Policy",
    "Profile",
    "SpecError",
    "Worker",
    "load_policy",
    "load_spec",
    "run_serial",
]

# Imported on first use, so that the command line starts without torch or gRPC.
_LAZY = {
    "client.client": ("Client", "Job"),
    "client.results": ("Expert", "JobStatus", "LogLine", "Phase", "Profile", "Worker"),
    "client.serial": ("run_serial",),
    "networks.policy": ("Policy", "load_policy"),
    "spec": ("JobSpec", "load_spec"),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
