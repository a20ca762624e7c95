"""A copy of the Compose files under a project name of its own, used as the manual says."""

import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
API = "127.0.0.1:7460"


class Stack:
    def __init__(self, folder, program=("docker", "compose"), **settings):
        self.folder, self.name = folder, f"levelfleet-test-{secrets.token_hex(3)}"
        self._program, self._settings = program, {"COMPOSE_PROJECT_NAME": self.name}
        shutil.copy(ROOT / "docker-compose.yml", folder)
        shutil.copytree(ROOT / "deploy", folder / "deploy")
        self.set(**settings)

    def set(self, **settings):
        """Writes them in .env. None takes one out."""
        self._settings |= settings
        lines = (f"{name}={value}\n" for name, value in self._settings.items() if value is not None)
        (self.folder / ".env").write_text("".join(lines))

    def compose(self, *arguments, **options):
        theirs = ("LEVELFLEET_", "COMPOSE_", "WANDB_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(theirs)}
        return _output(*self._program, *arguments, cwd=self.folder, env=environment, **options)

    def config(self):
        return json.loads(self.compose("config", "--format", "json"))

    def up(self, *options):
        self.compose("up", "--detach", "--wait", *options)

    def client(self, *arguments):
        return self.compose("run", "--rm", "-T", "client", *arguments)

    def containers(self, *services):
        """What `docker inspect` says of each that runs."""
        ids = self.compose("ps", "--quiet", *services).split()
        return json.loads(docker("inspect", *ids)) if ids else []

    def leftovers(self):
        ours = "--quiet", f"--filter=label=com.docker.compose.project={self.name}"
        lists = (("ps", "--all"), ("volume", "ls"), ("network", "ls"))
        return [name for command in lists for name in docker(*command, *ours).split()]

    def remove(self):
        self.compose("--profile", "monitoring", "down", "--volumes", "--remove-orphans")


def docker(*arguments, **options):
    return _output("docker", *arguments, **options)


def address_of(container):
    (network,) = container["NetworkSettings"]["Networks"].values()
    return network["IPAddress"]


def _output(*arguments, input="", **options):
    arguments = [str(argument) for argument in arguments]
    done = subprocess.run(arguments, input=input, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{' '.join(arguments)} gave {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout.strip()
