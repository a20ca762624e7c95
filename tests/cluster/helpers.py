import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.numpy import load_file

from levelfleet.cluster.home import Home

ROOT = Path(__file__).resolve().parents[2]
LEVELFLEET = [sys.executable, "-m", "levelfleet"]
UPDATE = 128
TINY = {
    "env": {"id": "procgen/bigfish", "levels": "0-9", "max_episode_steps": 40},
    "algorithm": {"name": "ppo", "envs": 8, "rollout": 16, "epochs": 2, "minibatches": 2},
    "network": {"name": "nature", "hidden": 32},
    "steps": 3 * UPDATE,
}
ENDLESS = TINY | {"steps": "100M"}


def until(condition, seconds=90, what="the condition", pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {seconds} s"
        time.sleep(pause)
    return result


def once(job, condition, seconds=90, pause=0.05):
    """The job's first status that meets the condition."""

    def check():
        status = job.status()
        assert condition(status) or not status.done, f"the job ended first: {status}"
        return status if condition(status) else None

    return until(check, seconds, f"the condition on {job}", pause)


def log_of(job):
    return "\n".join(line.message for line in job.logs())


def metrics(status):
    lines = Path(status.folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def weights(policy_path):
    return {name: array.tobytes() for name, array in load_file(policy_path).items()}


def command(*arguments, **options):
    arguments = [*LEVELFLEET, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, **options)


def write_spec(folder, spec):
    path = folder / "spec.json"
    path.write_text(json.dumps(spec))
    return path


def cluster_processes(home):
    supervisor = psutil.Process(Home(home).cluster().pid)
    return [supervisor, *supervisor.children(recursive=True)]


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def dashboard_actors(url, token):
    from urllib.request import ProxyHandler, Request, build_opener

    request = Request(f"{url}/api/v0/actors?detail=1", headers={"Authorization": f"Bearer {token}"})
    with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
        actors = json.load(response)["data"]["result"]["result"]
    return {actor["name"]: actor for actor in actors if actor["state"] == "ALIVE"}
