import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.numpy import load_file

from levelfleet.store.home import Home

ROOT = Path(__file__).resolve().parents[2]
LEVELFLEET = [sys.executable, "-m", "levelfleet"]
UPDATE = 128
TINY = {
    "env": {"id": "procgen/bigfish", "levels": "0-9", "max_episode_steps": 40},
    "algorithm": {"name": "ppo", "envs": 8, "rollout": 16, "epochs": 2, "minibatches": 2},
    "network": {"name": "nature", "hidden": 32},
    "steps": 3 * UPDATE,
}
# Long enough to be disturbed, with state in the optimiser, a schedule and the reward statistics.
STEADY = TINY | {
    "algorithm": TINY["algorithm"] | {"learning_rate": {"start": 1e-3, "end": 0}, "epochs": 1},
    "network": {"name": "mlp", "hidden": 4},
    "steps": 80 * UPDATE,
    "checkpoint_every": 0.15,
}
ENDLESS = TINY | {"steps": "100M"}


def until(condition, seconds=90, what="the condition", pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {seconds} s"
        time.sleep(pause)
    return result


def once(job, condition, seconds=90, pause=0.1):
    """The job's first status that meets the condition."""

    def check():
        status = job.status()
        assert condition(status) or not status.done, f"the job ended first: {status}"
        return status if condition(status) else None

    return until(check, seconds, f"the condition on {job}", pause)


def log_of(job):
    return "\n".join(line.message for line in job.logs())


def metrics(status):
    return metrics_in(status.folder)


def metrics_in(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def weights(policy_path):
    return {name: array.tobytes() for name, array in load_file(policy_path).items()}


def outcome_in(folder):
    """What a fault must not change: the weights, and each update's steps, episodes and losses."""
    keys = ("steps", "episodes", "mean_return", "learning_rate", "value_loss")
    rows = [[row.get(key) for key in keys] for row in metrics_in(folder)]
    return weights(Path(folder, "policy.safetensors")), rows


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


def process_named(home, word):
    """The one process of a cluster with this in its command."""
    found = []
    for process in cluster_processes(home):
        with suppress(psutil.Error):
            if word in " ".join(process.cmdline()[:3]):
                found.append(process)
    (process,) = found
    return process


def start_up(home, *options):
    """`levelfleet up`, once it is ready."""
    process = subprocess.Popen([*LEVELFLEET, "up", "--home", home, *options])
    until(lambda: Home(home).cluster() or process.poll() is not None, 180, "the cluster's start")
    assert process.poll() is None
    return process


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
