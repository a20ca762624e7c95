"""Adds this machine to a running cluster, and keeps it there."""

import logging
import platform
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import grpc

from levelfleet.cluster import programs
from levelfleet.cluster.addresses import address_facing, own_address, with_port
from levelfleet.cluster.exposure import refuse_exposure
from levelfleet.cluster.gpu_check import claim_gpus
from levelfleet.cluster.health import HealthFile
from levelfleet.cluster.supervisor import Supervisor
from levelfleet.core.errors import BadInput, ClusterError
from levelfleet.core.versions import library_versions
from levelfleet.transport.rpc import Credentials, check_server_credentials, open_channel
from levelfleet.transport.v1 import jobs_pb2, jobs_pb2_grpc

_CALL_SECONDS = 5.0
_RETRY_SECONDS = 1.0

_log = logging.getLogger(__name__)


def describe_cluster(
    address: str, credentials: Credentials, server_name: str | None = None
) -> jobs_pb2.Cluster:
    with open_channel(address, credentials, server_name=server_name) as channel:
        try:
            return jobs_pb2_grpc.JobsStub(channel).DescribeCluster(
                jobs_pb2.DescribeClusterRequest(),
                metadata=credentials.metadata,
                timeout=_CALL_SECONDS,
            )
        except grpc.RpcError as error:
            reason = error.details()
            raise ClusterError(f"cannot use the coordinator at {address}: {reason}") from None


def check_joined(address: str, credentials: Credentials, host: str, role: str) -> None:
    nodes = describe_cluster(address, credentials).nodes
    if not any(node.host == host and role in node.roles for node in nodes):
        raise ClusterError(f"the coordinator knows of no {role} node at {host}")


def join_cluster(
    address: str,
    roles: Sequence[str],
    listen: str | None,
    firewalled: bool,
    cpus: int | None,
    gpus: int | None,
    wait: bool,
    logs: Path,
    on_joined: Callable[[], None],
) -> None:
    """Returns after a signal. Once it has joined, or with `wait`, it outlasts any outage."""
    address, credentials = with_port(address), Credentials.from_environment()
    check_server_credentials(credentials)
    host = own_address(listen) if listen else None
    gpus, last_complaint = claim_gpus(gpus), ""

    def joined() -> None:
        nonlocal wait, last_complaint
        wait, last_complaint = True, ""
        on_joined()

    while True:
        try:
            # Asked anew each time, since a restart may move Ray's head.
            cluster = describe_cluster(address, credentials)
            _check_versions(cluster)
            own = host or address_facing(address)
            refuse_exposure(own, firewalled)
            with programs.scratch_folder() as scratch:
                site = programs.Site(own, credentials.token, scratch, roles, cpus, gpus, logs)
                node = programs.ray_node(site, cluster.ray_address)
                health = HealthFile(partial(check_joined, address, credentials, own, roles[0]))
                Supervisor([node], scratch, None).run(joined, False, health.renew)
            return
        except (ClusterError, OSError) as error:
            if not wait:
                raise ClusterError(str(error)) from None
            if (complaint := str(error)) != last_complaint:
                _log.warning("%s; trying again", complaint)
            last_complaint = complaint
        time.sleep(_RETRY_SECONDS)


def _check_versions(cluster: jobs_pb2.Cluster) -> None:
    versions = library_versions()
    for name, theirs, ours in (
        ("Levelfleet", cluster.version, versions["levelfleet"]),
        ("Python", cluster.python_version, platform.python_version()),
        ("Ray", cluster.ray_version, versions["ray"]),
    ):
        if theirs != ours:
            raise BadInput(
                f"the cluster runs {name} {theirs} and this machine {ours}; they must be equal"
            )
