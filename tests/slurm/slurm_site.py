"""A Slurm site: Debian's daemons, on hosts that have their own name, loopback, boot id and lock."""

import os
import subprocess
import uuid
from pathlib import Path

import psutil

from tests.cluster.helpers import until
from tests.deploy.hosts import BRIDGE_ADDRESS

PATIENCE = 600
CONFIG = """
ClusterName=test
SlurmctldHost=head({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=120
MessageTimeout=60
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# Locks are local to a host, as each has a file of its own in place of the home's.
BOOT = """
hostname "$1" && mount --bind "$2/hosts" /etc/hosts && mount -t tmpfs none /dev/shm &&
mount --bind "$2/$1.boot" /proc/sys/kernel/random/boot_id && mount --bind "$2/$1.lock" "$3/lock" &&
shift 3 && { "$@" & touch /dev/shm/ready; wait; }
"""


class Site:
    def __init__(self, network, folder):
        self.folder, self.home = folder, folder / "a home"
        self.home.mkdir()
        (self.home / "lock").touch()
        self.environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "TMPDIR": "/dev/shm"}
        self._booted, self._daemons = {}, []
        self._hosts = {name: network.add_host(name) for name in ("login", "node1", "node2")}
        (folder / "hosts").write_text(network.hosts_file.read_text())
        nodes = "".join(
            f"NodeName={name} NodeAddr={self._hosts[name].address} "
            "CPUs=8 RealMemory=32768 Gres=gpu:1\n"
            for name in ("node1", "node2")
        )
        config = CONFIG.format(address=BRIDGE_ADDRESS, folder=folder)
        (folder / "slurm.conf").write_text(nodes + config)
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")  # Slurm only counts them
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which is left unused
        (folder / "munge.key").write_bytes(os.urandom(128))

    def start(self):
        folder = self.folder
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        paths = (f"--{flag}={folder}/munge.{ending}" for flag, ending in files.items())
        self._daemons.append(self._start("munged", "munged", "--foreground", "--force", *paths))
        until((folder / "munge.socket").exists, PATIENCE)
        head = ["unshare", "--uts", "sh", "-c", "hostname head && exec slurmctld -D"]
        self._daemons.append(self._start("head", *head))
        self.boot("login", "sleep", "infinity")
        for name in ("node1", "node2"):
            self.boot(name)

        def are_idle():
            assert all(map(psutil.Process.is_running, self._booted.values())), f"see {folder}"
            return self.attempt("sinfo", "-h", "-p", "main", "-o", "%D %t").stdout == "2 idle\n"

        until(are_idle, PATIENCE, pause=1)

    def _start(self, name, *command):
        with (self.folder / f"{name}.log").open("ab") as log:
            return psutil.Popen(command, env=self.environment, stdout=log, stderr=log)

    def boot(self, name, *command):
        (self.folder / f"{name}.boot").write_text(f"{uuid.uuid4()}\n")
        (self.folder / f"{name}.lock").touch()
        (self.folder / name).mkdir(exist_ok=True)
        unshare = ["unshare", "--uts", "--ipc", "--pid", "--mount-proc", "--fork"]
        script = ["bash", "-c", BOOT, "boot", name, self.folder, self.home]
        outer = self._start(
            name, *self._hosts[name].enter, *unshare, *script, *(command or ("slurmd", "-D", "-b"))
        )
        (init,) = until(outer.children, PATIENCE)
        until(Path(f"/proc/{init.pid}/root/dev/shm/ready").exists, PATIENCE)
        self._booted[name] = init

    def crash(self, name):
        self._booted.pop(name).kill()

    def close(self):
        for name in list(self._booted):
            self.crash(name)
        for daemon in reversed(self._daemons):
            daemon.terminate()
            daemon.wait()

    def attempt(self, *command):
        """On the login node."""
        enter = ["nsenter", f"--target={self._booted['login'].pid}", "--all", f"--wd={self.folder}"]
        return subprocess.run(
            [*enter, *map(str, command)],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def run(self, *command):
        outcome = self.attempt(*command)
        assert not outcome.returncode, outcome
        return outcome.stdout.strip()

    def job(self, number):
        words = self.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(word.partition("=")[::2] for word in words)

    def job_once(self, number, state, **fields):
        def check():
            job = self.job(number)
            if job["JobState"] == state and fields.items() <= job.items():
                return job
            assert job["JobState"] not in ("FAILED", "COMPLETED", "TIMEOUT"), self.output(number)

        return until(check, PATIENCE, f"{state} {fields}", pause=1)

    def output(self, number):
        path = self.folder / f"slurm-{number}.out"
        return path.read_text() if path.exists() else ""
