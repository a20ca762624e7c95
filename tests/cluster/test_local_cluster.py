"""Clusters of their own: how they start, what they touch, and that they leave nothing behind."""

import json
import os
import re
import shutil
import signal
import site
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from levelfleet import Client
from levelfleet.store.home import Home
from tests.cluster.helpers import (
    ENDLESS,
    LEVELFLEET,
    ROOT,
    TINY,
    cluster_processes,
    command,
    dashboard_actors,
    once,
    survivors,
    until,
    write_spec,
)

SCRIPT = """
import sys, grpc, procgen
from levelfleet import Client
env = procgen.ProcgenGym3Env(2, "maze")
channel = grpc.insecure_channel("unix:unused")
client = Client.local(sys.argv[1])
print(client.submit(sys.argv[2]).wait().state, flush=True)
sys.stdin.read()
"""


def start_run(spec_path, home):
    """A `run` in its own process group, as in a terminal, once it has trained a little."""
    arguments = [*LEVELFLEET, "run", spec_path, "--home", home, "--json"]
    run = subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, start_new_session=True)
    until(Home(home).cluster)
    with Client(home=home) as client:
        job = client.job(until(client.jobs)[0].id)
        before = job.status().steps
        once(job, lambda status: status.steps > before)
    return run, cluster_processes(home)


@pytest.mark.slow
def test_sigterm_leaves_the_job_for_the_next_run_and_ctrl_c_cancels_it(tmp_path):
    spec, home = write_spec(tmp_path, ENDLESS), tmp_path / "home"
    jobs = []
    for number, state in ((signal.SIGTERM, "queued"), (signal.SIGINT, "cancelled")):
        run, processes = start_run(spec, home)
        os.killpg(run.pid, number)
        jobs.append(job := json.loads(run.communicate(timeout=60)[0]))
        assert (run.returncode, job["state"]) == (128 + number, state)
        assert job["checkpoint_steps"] == job["steps"] > 0
        assert not survivors(processes)
    assert jobs[0]["id"] == jobs[1]["id"] and jobs[0]["steps"] < jobs[1]["steps"]

    more = f"steps={job['steps'] + 128}"
    done = command(
        "run", "--resume", job["id"], "--set", more, "--serial", "--home", home, "--json"
    )
    assert json.loads(done.stdout)["steps"] == job["steps"] + 128


@pytest.mark.slow
def test_a_script_with_envs_and_channels_gets_a_second_cluster_that_dies_with_it(client, tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('shadowed by a file of the user')")
    script = tmp_path / "code/script.py"
    script.parent.mkdir()
    script.write_text(SCRIPT)
    arguments = [sys.executable, script, tmp_path / "home", write_spec(tmp_path, TINY)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(arguments, cwd=tmp_path, text=True, **pipes) as process:
        assert process.stdout.readline() == "succeeded\n"
        assert client.submit(TINY).wait().state == "succeeded"
        processes = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    until(lambda: not survivors(processes), 30, "the end of the cluster")


@pytest.fixture
def install(tmp_path):
    """Installs a target in a new environment that borrows only the dependencies of this one."""

    def run_pip(target):
        venv = tmp_path / "venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
        subprocess.run([*pip, "install", "-q", "--no-deps", target], check=True)
        (packages,) = venv.glob("lib/python*/site-packages")
        (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
        assert (packages / "levelfleet/transport/v1/jobs_pb2.py").exists()
        return venv / "bin/levelfleet"

    return run_pip


def test_a_wheel_runs_a_job_and_contacts_only_loopback(tmp_path, install):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "services", source / "services")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source]
    subprocess.run(pip, check=True)
    levelfleet, trace = install(next(tmp_path.glob("*.whl"))), tmp_path / "trace"

    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace, "-e", "connect,bind,sendto,sendmmsg"]
    run = [levelfleet, "run", write_spec(tmp_path, ENDLESS), "--home", "home", "--json"]
    home = Home(tmp_path / "home")
    with subprocess.Popen([*strace, *run], cwd=tmp_path, stdout=subprocess.PIPE) as traced:
        until(home.cluster)
        with Client(home=home.path) as client:
            job = client.job(until(client.jobs)[0].id)
            try:
                once(job, lambda status: status.steps > 0)
                commands = [" ".join(each.cmdline()) for each in cluster_processes(home.path)]
                assert not any("cluster.dashboard" in line for line in commands)
                # The first visit starts the dashboard, which is the part that would probe.
                assert dashboard_actors(client.dashboard, home.token())
            finally:
                job.cancel()
        assert Path(json.load(traced.stdout)["policy"]).is_relative_to(home.path)
    pattern = r'(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    addresses = set(re.findall(pattern, trace.read_text(errors="replace")))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.slow
def test_an_install_from_git_runs_a_job_even_without_redis(tmp_path, install):
    levelfleet = install(f"git+file://{ROOT}")
    done = subprocess.run(
        [levelfleet, "run", write_spec(tmp_path, TINY), "--home", "home", "--json"],
        cwd=tmp_path,
        env=os.environ | {"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert json.loads(done.stdout)["state"] == "succeeded"
    assert "weights pass through files" in done.stderr
