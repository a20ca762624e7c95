"""Carries out a compose file without a Docker engine."""

import json
import os
import subprocess
from graphlib import TopologicalSorter

from tests.cluster.helpers import ROOT, until
from tests.deploy.hosts import Container, run

_FETCHED = ROOT / ".venv/tools/bin/docker-compose"
VOLUME_MEGABYTES = 200


def compose_config(*overrides, **variables):
    """What `docker compose config` makes of the files."""
    program = [_FETCHED] if _FETCHED.exists() else ["docker", "compose"]
    files = [f"--file={name}" for name in ("docker-compose.yml", *overrides)]
    arguments = [*program, *files, "config", "--format", "json"]
    return json.loads(subprocess.check_output(arguments, cwd=ROOT, env=os.environ | variables))


class Compose:
    def __init__(self, config, network, folder):
        self.services, self._network, self._folder = config["services"], network, folder
        self.containers = {name: [] for name in self.services}
        self.volumes = {name: folder / name for name in config["volumes"]}
        for path in self.volumes.values():
            path.mkdir()
            options = f"size={VOLUME_MEGABYTES}m,uid=10001,gid=10001,mode=700"  # as in the image
            run("mount", "-t", "tmpfs", "-o", options, "volume", path)
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        self._order = list(TopologicalSorter(needs).static_order())
        self._proxies = []

    def up(self):
        for name in self._order:
            for other, need in self.services[name].get("depends_on", {}).items():
                if need["condition"] == "service_completed_successfully":
                    assert [container.wait() for container in self.containers[other]] == [0]
                elif need["condition"] == "service_healthy":
                    self.wait_until_healthy(other)
            self.scale(name, self.services[name].get("deploy", {}).get("replicas", 1))
        self.wait_until_healthy(*(name for name in self._order if name != "secrets"))

    def scale(self, name, replicas):
        while len(self.containers[name]) > replicas:
            self.containers[name].pop().stop(grace=30)
        while len(self.containers[name]) < replicas:
            self.containers[name].append(self._start(name))

    def down(self):
        for name in reversed(self._order):
            self.scale(name, 0)
        while self._proxies:
            with self._proxies.pop() as proxy:
                proxy.kill()

    def exec(self, name, *command):
        done = self.containers[name][0].exec(*command)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def is_healthy(self, name):
        form, *check = self.services[name]["healthcheck"]["test"]
        assert form == "CMD"
        return all(container.exec(*check).returncode == 0 for container in self.containers[name])

    def wait_until_healthy(self, *names):
        for name in names:
            what = f"the health of {name} (logs in {self._folder})"
            until(lambda name=name: self.is_healthy(name), 180, what, pause=1)

    def _start(self, name):
        service = self.services[name]
        host = None if service.get("network_mode") == "host" else self._network.add_host(name)
        for port in service.get("ports", ()):
            listen = f"TCP-LISTEN:{port['published']},bind={port['host_ip']},fork,reuseaddr"
            target = f"TCP:{host.address}:{port['target']}"
            self._proxies.append(subprocess.Popen(["socat", "-lf/dev/null", listen, target]))
        return Container(
            self._network,
            host,
            service["command"],
            log=self._folder / f"{name}-{len(self.containers[name]) + 1}.log",
            environment={name: value for name, value in service["environment"].items() if value},
            volumes=[
                (self.volumes[mount["source"]], mount["target"], mount.get("read_only"))
                for mount in service["volumes"]
            ],
            restart=service["restart"] != "no",
            user=service["user"],
            shm_bytes=service["shm_size"],
        )
