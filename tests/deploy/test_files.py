"""What can be checked of the deployment files without an engine or a Kubernetes cluster."""

import os
import subprocess
from dataclasses import fields
from importlib import metadata
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import typer
import yaml

from levelfleet.cli import app
from levelfleet.coordinator.scheduling.pool import ROLES
from levelfleet.core.settings import Settings
from tests.cluster.helpers import ROOT

KUBERNETES = "1.33"
MANIFESTS = [
    document
    for path in sorted(ROOT.glob("deploy/kubernetes/*.yaml"))
    for document in yaml.safe_load_all(path.read_text())
]
(RAY_CLUSTER,) = (manifest for manifest in MANIFESTS if manifest["kind"] == "RayCluster")
RAY_GROUPS = [RAY_CLUSTER["spec"]["headGroupSpec"], *RAY_CLUSTER["spec"]["workerGroupSpecs"]]
POD_TEMPLATES = [group["template"] for group in RAY_GROUPS] + [
    manifest["spec"]["template"] for manifest in MANIFESTS if manifest["kind"] == "Deployment"
]


def test_kubernetes_objects_and_pod_templates_fit_the_kubernetes_schema():
    pods = [{"apiVersion": "v1", "kind": "PodTemplate", "template": t} for t in POD_TEMPLATES]
    for document in [manifest for manifest in MANIFESTS if manifest is not RAY_CLUSTER] + pods:
        kubernetes_validate.validate(document, KUBERNETES, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pods[0] | {"templates": {}}, KUBERNETES, strict=True)


def closed(schema):
    """Kubernetes drops or refuses a field that a definition lacks, where JSON Schema allows it."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(inner) for key, inner in schema.items()}
    has_fields = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False} | schema if has_fields else schema


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="needs KubeRay's definition, as in CI")
def test_the_ray_cluster_fits_kuberays_schema():
    """$KUBERAY_CRD names a copy of KubeRay's ray.io_rayclusters.yaml."""
    versions = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())["spec"]["versions"]
    (schema,) = (v["schema"]["openAPIV3Schema"] for v in versions if v["name"] == "v1")
    validator = jsonschema.Draft7Validator(closed(schema))
    validator.validate(RAY_CLUSTER)
    assert not validator.is_valid(RAY_CLUSTER | {"spec": RAY_CLUSTER["spec"] | {"workers": []}})


def test_the_ray_cluster_agrees_with_the_other_files():
    """It does not check the names of KubeRay's fields, or that the operator starts these pods."""
    head, *workers = RAY_GROUPS
    (settings,) = (manifest for manifest in MANIFESTS if manifest["kind"] == "ConfigMap")
    (container,) = head["template"]["spec"]["containers"]
    port = next(
        each["containerPort"] for each in container["ports"] if each["name"] == "gcs-server"
    )
    assert head["rayStartParams"]["port"] == str(port)
    service = f"{RAY_CLUSTER['metadata']['name']}-head-svc"  # as KubeRay names it
    assert settings["data"]["LEVELFLEET_RAY_ADDRESS"] == f"{service}:{port}"
    assert f"\nray=={RAY_CLUSTER['spec']['rayVersion']};" in (ROOT / "constraints.txt").read_text()
    images = {each["image"] for pod in POD_TEMPLATES for each in pod["spec"]["containers"]}
    assert images == {f"levelfleet:{metadata.version('levelfleet')}"}
    assert all(each["minReplicas"] <= each["replicas"] <= each["maxReplicas"] for each in workers)
    assert sorted(each["groupName"] for each in workers) == sorted(ROLES)


@pytest.mark.parametrize(
    "template", POD_TEMPLATES, ids=lambda t: t["spec"]["containers"][0]["name"]
)
def test_pods_run_commands_that_exist(template):
    (container,) = template["spec"]["containers"]
    program, *arguments = container["command"]
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    assert not command.make_context(program, arguments).args
    (settings,) = (manifest for manifest in MANIFESTS if manifest["kind"] == "ConfigMap")
    probe = ["rm", settings["data"]["LEVELFLEET_HEALTH_FILE"]]
    assert container["readinessProbe"]["exec"]["command"] == probe


def test_compose_passes_on_every_timer():
    passed = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["x-environment"]
    assert {f"LEVELFLEET_{field.name.upper()}" for field in fields(Settings)} <= passed.keys()


@pytest.mark.parametrize(
    "command, is_refused",
    [
        ("run job.yaml", True),
        ("--json run job.yaml --serial", True),
        ("up", True),
        ("run job.yaml --home runs", False),
        ("--home=runs run job.yaml", False),
        ("run --help", False),
        ("download run --out up", False),
    ],
)
def test_composes_client_starts_no_job_that_would_vanish_with_it(tmp_path, command, is_refused):
    done = subprocess.run(
        [ROOT / "deploy/as-owner", "levelfleet", *command.split()],
        env={"PATH": os.defpath, "LEVELFLEET_TOKEN_FILE": tmp_path / "none"},
        capture_output=True,
        text=True,
    )
    assert ("submit SPEC --wait" if is_refused else "no token yet") in done.stderr
    assert done.returncode
