"""Levelfleet: a distributed actor-learner service for Procgen and Atari."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from levelfleet.core.errors import BadInput, ClusterError, JobFailed, LevelfleetError, SpecError

if TYPE_CHECKING:
    from levelfleet.client.client import Client, Job
    from levelfleet.client.job_folder import JobFolder
    from levelfleet.client.offline import open_job
    from levelfleet.client.serial import run_serial
    from levelfleet.core.formats.results import Comparison, Estimate, MethodResult, Score
    from levelfleet.envs.as_gymnasium import gymnasium_env, register_gymnasium_envs
    from levelfleet.envs.replays import Replays, Trajectory, load_replays
    from levelfleet.jobs.status import (
        Expert,
        JobStatus,
        LevelResult,
        LogLine,
        Phase,
        Profile,
        Worker,
    )
    from levelfleet.policies.file import load_policy
    from levelfleet.policies.policy import Policy
    from levelfleet.spec.base import JobSpec
    from levelfleet.spec.catalogue import Entry, catalogue
    from levelfleet.spec.job import load_spec
    from levelfleet.spec.schema import spec_schema
    from levelfleet.web.report import write_report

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
    "JobFolder",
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
    "gymnasium_env",
    "load_policy",
    "load_replays",
    "load_spec",
    "open_job",
    "register_gymnasium_envs",
    "run_serial",
    "spec_schema",
    "write_report",
]

# Imported on first use, so that the command line starts without torch or gRPC.
_LAZY = {
    "client.client": ("Client", "Job"),
    "jobs.status": (
        "Expert",
        "JobStatus",
        "LevelResult",
        "LogLine",
        "Phase",
        "Profile",
        "Worker",
    ),
    "client.job_folder": ("JobFolder",),
    "client.offline": ("open_job",),
    "envs.as_gymnasium": ("gymnasium_env", "register_gymnasium_envs"),
    "web.report": ("write_report",),
    "spec.schema": ("spec_schema",),
    "client.serial": ("run_serial",),
    "core.formats.results": ("Comparison", "Estimate", "MethodResult", "Score"),
    "envs.replays": ("Replays", "Trajectory", "load_replays"),
    "policies.policy": ("Policy",),
    "policies.file": ("load_policy",),
    "spec.base": ("JobSpec",),
    "spec.job": ("load_spec",),
    "spec.catalogue": ("Entry", "catalogue"),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
