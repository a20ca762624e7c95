"""Hosts on a bridge, and commands that see only their own host, made of Linux namespaces."""

import os
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

import levelfleet
from tests.conftest import SHORT_TIMERS

BRIDGE_ADDRESS = "10.77.0.1"
# What a host has: the system, Python, and the installed package.
_IMAGE = ("/usr", "/etc", "/sys", sys.base_prefix, sys.prefix, Path(levelfleet.__file__).parents[1])
_IMAGE_ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin",
    "PYTHONPATH": str(_IMAGE[-1]),
    "HOME": "/tmp",
}


def run(*arguments):
    subprocess.run([str(argument) for argument in arguments], check=True)


class Network:
    """A bridge in this process's namespace, which must have no way out."""

    def __init__(self, folder):
        links = subprocess.check_output(["ip", "-o", "link"], text=True).splitlines()
        routes = subprocess.check_output(["ip", "route"], text=True)
        assert not routes and not any(",UP" in link for link in links), (
            "run scripts/test-namespaces.sh"
        )
        Path("/run/netns").mkdir(exist_ok=True)
        run("mount", "-t", "tmpfs", "netns", "/run/netns")
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", "fleet", "up", "type", "bridge")
        run("ip", "address", "add", f"{BRIDGE_ADDRESS}/24", "dev", "fleet")
        self.hosts_file = folder / "hosts"
        self._numbers, self._names = count(2), {"localhost": "127.0.0.1"}
        self.name("bridge", BRIDGE_ADDRESS)

    def name(self, name, address):
        self._names[name] = address
        self.hosts_file.write_text("".join(f"{at} {name}\n" for name, at in self._names.items()))

    def add_host(self, *names):
        host = Host(next(self._numbers))
        for name in (host.name, *names):
            self.name(name, host.address)
        return host


class Host:
    def __init__(self, number):
        self.name, self.address = f"host{number}", f"10.77.0.{number}"
        self.enter = ["ip", "netns", "exec", self.name]
        run("ip", "netns", "add", self.name)
        run("ip", "link", "add", self.name, "type", "veth", "peer", "eth0", "netns", self.name)
        run("ip", "link", "set", self.name, "master", "fleet", "up")
        run("ip", "-n", self.name, "address", "add", f"{self.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            run("ip", "-n", self.name, "link", "set", link, "up")


class Container:
    """A command with its own processes, /tmp and /dev/shm. Without a host, it has our network."""

    def __init__(self, network, host, command, *, log, environment, volumes=()):
        self.host, self.log = host, log
        self._environment = _IMAGE_ENVIRONMENT | SHORT_TIMERS | environment
        self._as_user = ["setpriv", "--reuid=10001", "--regid=10001", "--clear-groups", "--nnp"]
        sandbox = ["bwrap", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--die-with-parent"]
        sandbox += ["--hostname", host.name if host else "bridge", "--chdir", "/tmp"]
        sandbox += ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/tmp"]
        sandbox += ["--perms", "1777", "--size", str(2**29), "--tmpfs", "/dev/shm"]
        for path in map(Path, _IMAGE):
            sandbox += ["--dir", path.parent, "--ro-bind", path, path]
        for name in ("bin", "sbin", "lib", "lib64"):
            sandbox += ["--symlink", f"usr/{name}", f"/{name}"]
        sandbox += ["--ro-bind", network.hosts_file, "/etc/hosts"]
        for source, target, read_only in volumes:
            sandbox += ["--ro-bind" if read_only else "--bind", source, target]
        arguments = [*(host.enter if host else ()), *sandbox, *self._as_user, *command]
        with log.open("ab") as file:
            self.process = psutil.Popen(arguments, env=self._environment, stdout=file, stderr=file)

    def processes(self):
        """Below the sandbox's own two, the command comes first."""
        with suppress(psutil.Error):
            return self.process.children(recursive=True)[1:]
        return []

    def exec(self, *command):
        target = next((process.pid for process in self.processes()), os.getpid() + 2**22)
        enter = ["nsenter", f"--target={target}", "--all", "--root", "--wd", *self._as_user]
        return subprocess.run(
            [*enter, *command], env=self._environment, capture_output=True, text=True
        )

    def wait(self):
        return self.process.wait()

    def kill(self):
        with suppress(psutil.Error):
            self.process.kill()

    def stop(self, grace=10):
        for process in self.processes()[:1]:
            process.terminate()
        with suppress(psutil.TimeoutExpired):
            self.process.wait(grace)
        self.kill()
        return self.wait()
