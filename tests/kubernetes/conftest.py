"""Kubernetes' own control plane, from the programs on the PATH. No kubelet runs."""

import os
import secrets
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from tests.cluster.helpers import until
from tests.deploy.hosts import BRIDGE_ADDRESS, Network

PATIENCE = 600
CONTROLLERS = "deployment,replicaset,serviceaccount,persistentvolume-binder"


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    return Network(tmp_path_factory.mktemp("network"))


@pytest.fixture(scope="session")
def control_plane(network, tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    (folder / "users.csv").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key"], check=True)
    server = {"server": "https://127.0.0.1:6443", "certificate-authority": "apiserver.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(yaml.safe_dump(config))

    def start(*command):
        with (folder / f"{command[0]}.log").open("w") as log:
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        stack.callback(process.wait)
        stack.callback(process.kill)
        return process

    def is_ready():
        assert api.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
        return not subprocess.run(
            ["kubectl", "get", "--raw=/readyz"], capture_output=True
        ).returncode

    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(folder / "config"))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        start("etcd", "--unsafe-no-fsync")
        api = start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={BRIDGE_ADDRESS}",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--cert-dir=.",
            "--token-auth-file=users.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--disable-admission-plugins=TaintNodesByCondition",  # no kubelet calls a node ready
        )
        until(is_ready, PATIENCE, pause=3)
        common = ("--kubeconfig=config", "--leader-elect=false", "--secure-port=0")
        start("kube-controller-manager", *common, f"--controllers={CONTROLLERS}")
        start("kube-scheduler", *common)
        yield
