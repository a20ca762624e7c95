"""The manual's commands against a real API server. `make test-kubernetes` runs them.

$KUBERAY_CRD names KubeRay's ray.io_rayclusters.yaml. Without it, a RayCluster may hold any field.
"""

import json
import os
import re
import subprocess
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from levelfleet.core.settings import Settings
from tests.cluster.helpers import ROOT, until
from tests.deploy.hosts import Container
from tests.kubernetes.conftest import PATIENCE

pytestmark = pytest.mark.timeout(3 * PATIENCE)

MANUAL = (ROOT / "docs/deployment.md").read_text()
COMMANDS = re.search(r"## Kubernetes\n.*?```sh\n(.*?)```", MANUAL, re.S)[1]
*GUIDE, WAIT, FORWARD = COMMANDS.splitlines()  # the last two need a kubelet
ANY_RAY_CLUSTER = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: rayclusters.ray.io}
spec:
  group: ray.io
  scope: Namespaced
  names: {kind: RayCluster, plural: rayclusters}
  versions:
    - {name: v1, served: true, storage: true,
       schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
"""


def kubectl(*arguments, given=None):
    done = subprocess.run(["kubectl", *arguments], input=given, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def get(*what):
    return json.loads(kubectl("get", *what, "--output=json"))


def create(kind, metadata, **fields):
    document = {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}
    kubectl("create", "--validate=strict", "--filename=-", given=json.dumps(document))


def add_node(architecture):
    labels = {"kubernetes.io/arch": architecture, "kubernetes.io/os": "linux"}
    room = {"cpu": "64", "memory": "256Gi", "pods": "100"}
    create("Node", {"name": architecture, "labels": labels}, status={"allocatable": room})


def pods():
    return {pod["spec"]["containers"][0]["name"]: pod for pod in get("pods")["items"]}


@pytest.fixture(scope="module")
def token(control_plane):
    """Follows the manual, and then makes a pod of each of Ray's groups, as KubeRay would."""
    kubectl("create", f"--filename={os.environ.get('KUBERAY_CRD', '-')}", given=ANY_RAY_CLUSTER)
    until(
        lambda: "rayclusters" in kubectl("api-resources", "--api-group=ray.io"), PATIENCE, pause=2
    )
    until(lambda: get("serviceaccounts")["items"], PATIENCE, pause=2)
    kubectl("label", "namespace/default", "pod-security.kubernetes.io/enforce=restricted")
    disk = {"capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteOnce"]}
    create("PersistentVolume", {"name": "disk"}, spec=disk | {"hostPath": {"path": "/unused"}})
    add_node("arm64")

    script = "\n".join([*GUIDE, 'echo "$LEVELFLEET_TOKEN"'])
    done = subprocess.run(["bash", "-ec", script], cwd=ROOT, capture_output=True, text=True)
    assert not (done.returncode or done.stderr), done.stderr  # the server has no warning either
    cluster = get("raycluster/levelfleet")["spec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        create("Pod", {"name": group.get("groupName", "head")}, spec=group["template"]["spec"])
    until(lambda: len(pods()) == 5, PATIENCE, pause=2)
    return done.stdout.splitlines()[-1]


def test_pods_wait_for_an_x86_node(token):
    def refusals():
        conditions = (c for pod in pods().values() for c in pod["status"].get("conditions", ()))
        return [c for c in conditions if "node affinity/selector" in c.get("message", "")]

    until(lambda: len(refusals()) == 5, PATIENCE, pause=2)
    add_node("amd64")
    until(
        lambda: {p["spec"].get("nodeName") for p in pods().values()} == {"amd64"}, PATIENCE, pause=2
    )


def test_the_coordinator_has_time_to_stop(token):
    grace = pods()["coordinator"]["spec"]["terminationGracePeriodSeconds"]
    assert grace > 2 * Settings().stop_timeout + 3


def test_the_forwarded_ports_answer_on_the_pods_loopback(token, network, tmp_path):
    """That is where a kubelet connects them. The pods' own commands run, in namespaces."""
    _, _, service, *ports, _ = FORWARD.split()
    found = get(service)["spec"]
    assert get(WAIT.split()[-1])["spec"]["selector"]["matchLabels"] == found["selector"]
    assert [str(port["targetPort"]) for port in found["ports"]] == ports
    assert found["selector"].items() <= pods()["coordinator"]["metadata"]["labels"].items()

    for name in ("secrets", "data"):
        (tmp_path / name).mkdir()
        os.chown(tmp_path / name, 10001, 10001)
    (tmp_path / "secrets/token").write_text(token)
    volumes = [(tmp_path / name, f"/{name}", False) for name in ("secrets", "data")]
    settings = get("configmap/levelfleet")["data"]
    settings |= {
        f"LEVELFLEET_{name}_TIMEOUT": str(PATIENCE) for name in ("START", "HEAD", "WORKER")
    }
    names = {"head": "levelfleet-head-svc", "coordinator": "levelfleet-coordinator"}
    hosts, running = {part: network.add_host(name) for part, name in names.items()}, {}
    try:
        for part, host in hosts.items():
            (container,) = pods()[part]["spec"]["containers"]
            options = {"log": tmp_path / f"{part}.log", "environment": settings, "volumes": volumes}
            running[part] = Container(network, host, container["command"], **options)
        coordinator = running["coordinator"]

        def is_ready():
            assert coordinator.process.poll() is None, coordinator.log.read_text()
            return (tmp_path / "data/cluster.json").exists()

        until(is_ready, PATIENCE, pause=1)
        for part, each in running.items():
            probe = pods()[part]["spec"]["containers"][0]["readinessProbe"]["exec"]["command"]
            for _ in range(2):  # the file comes back
                until(lambda: not each.exec(*probe).returncode, PATIENCE, pause=1)  # noqa: B023
        listed = coordinator.exec("levelfleet", "jobs", "--json", f"--address=127.0.0.1:{ports[0]}")
        assert listed.stdout.strip() == "[]", listed.stderr
        page = f"http://{hosts['coordinator'].address}:{ports[1]}"
        request = Request(page, headers={"Authorization": f"Bearer {token}"})
        with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE) as response:
            assert b"the coordinator does not answer" in response.read()  # the page, not its login
        knock = f"import socket; socket.create_connection(('127.0.0.1', {ports[1]}))"
        assert not coordinator.exec("python", "-c", knock).returncode
        assert coordinator.stop(PATIENCE) == 0
    finally:
        for container in running.values():
            container.stop()
