"""Levelfleet: a distributed actor-learner service for Procgen and Atari."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from levelfleet.errors import BadInput, ClusterError, JobFailed, LevelfleetError, SpecError

if TYPE_CHECKING:
    from levelfleet.client.client import Client, Job
    from levelfleet.client.results import (
        Expert,
        JobStatus,
        LevelResult,
        LogLine,
        Phase,
        Profile,
        Worker,
    )
    from levelfleet.client.serial import run_serial
    from levelfleet.evaluation.results import Comparison, Estimate, MethodResult, Score
    from levelfleet.networks.policy import Policy, load_policy
    from levelfleet.replays import Replays, Trajectory, load_replays
    from levelfleet.spec import JobSpec, load_spec
    from levelfleet.spec.catalogue import Entry, catalogue

__all__ = [
    "BadInput",
    "Client",
    "ClusterError",
    "Comparison",
    "Entry",
    "Estimate",
    "Expert",
    "Job",
    "JobFailed",
    "JobSpec",
    "JobStatus",
    "LevelResult",
    "LevelfleetError",
    "LogLine",
    "MethodResult",
    "Phase",
    "Policy",
    "Profile",
    "Replays",
    "Score",
    "SpecError",
    "Trajectory",
    "Worker",
    "catalogue",
    "load_policy",
    "load_replays",
    "load_spec",
    "run_serial",
]

# Imported on first use, so that the command line starts without torch or gRPC.
_LAZY = {
    "client.client": ("Client", "Job"),
    "client.results": (
        "Expert",
        "JobStatus",
        "LevelResult",
        "LogLine",
        "Phase",
        "Profile",
        "Worker",
    ),
    "client.serial": ("run_serial",),
    "evaluation.results": ("Comparison", "Estimate", "MethodResult", "Score"),
    "replays": ("Replays", "Trajectory", "load_replays"),
    "networks.policy": ("Policy", "load_policy"),
    "spec": ("JobSpec", "load_spec"),
    "spec.catalogue": ("Entry", "catalogue"),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
