"""What a laptop can do with the light install: here, every other distribution is hidden."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from levelfleet import open_job, run_serial
from levelfleet.core.errors import EXTRAS
from levelfleet.core.versions import packages_by_module
from levelfleet.store.home import Home
from tests.cluster.helpers import ENDLESS, ROOT, TINY, once, write_spec
from tests.commands import Outcome
from tests.ideas import write_idea

tomllib = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")
FULL, CLIENT = (
    tomllib.loads((ROOT / folder / "pyproject.toml").read_text())
    for folder in (".", "deploy/client")
)
HIDING = """
import sys
from importlib.machinery import PathFinder

find, hidden = PathFinder.find_spec, {}
PathFinder.find_spec = lambda name, *more: None if name in hidden else find(name, *more)
"""
# One process runs all the commands, as each would take a second to start.
COMMANDS = """
import json, sys
from tests.commands import attempt

for line in sys.stdin:
    print(json.dumps(attempt(*json.loads(line))), flush=True)
"""
SESSION = """
import json, os, sys
from levelfleet import Client, LevelfleetError

client = Client(os.environ["LEVELFLEET_ADDRESS"], token=os.environ.pop("LEVELFLEET_TOKEN"))
trained = client.submit(spec := json.loads(sys.argv[1]))
statuses = [trained.wait()]
(policy,) = trained.download("mine.safetensors")
play = {"kind": "evaluate", "policy": "random", "episodes": 1}
envs = (
    {"policy": str(policy), "env": spec["env"] | {"levels": [0]}},
    {"env": {"id": "atari/pong", "max_episode_steps": 5}},
    {"env": "gym/CartPole-v1"},
)
statuses += [job.wait() for job in [client.submit(play | changes) for changes in envs]]
try:
    trained.metrics()
except LevelfleetError as error:
    print(json.dumps([[each.state for each in statuses], trained._repr_html_(), str(error)]))
"""


def with_dependencies(requirements):
    names = set()
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            names |= {canonicalize_name(requirement.name)}
            names |= with_dependencies(metadata.requires(requirement.name) or ())
    return names


@pytest.fixture(scope="module")
def owners():
    """By top-level module, the distributions that have it."""
    found = packages_by_module()
    return {module: set(map(canonicalize_name, names)) for module, names in found.items()}


@pytest.fixture(scope="module")
def laptop(tmp_path_factory, owners, shared_cluster):
    """Options for a subprocess that has the light set, a home of its own, and the token."""
    light = with_dependencies(CLIENT["project"]["dependencies"]) | {"levelfleet"}
    hidden = sorted(module for module, names in owners.items() if not names & light)
    assert {"torch", "ray", "procgen", "ale_py", "pandas"} <= set(hidden)
    folder = tmp_path_factory.mktemp("laptop")
    (folder / "sitecustomize.py").write_text(HIDING.format(hidden))
    variables = {
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT / "services"), str(ROOT)]),
        "LEVELFLEET_HOME": str(folder / "home"),
        "LEVELFLEET_ADDRESS": shared_cluster.address,
        "LEVELFLEET_TOKEN": Home(shared_cluster.home).token(),
    }
    return {"env": os.environ | variables, "cwd": folder}


@pytest.fixture(scope="module")
def command(laptop):
    """Runs one on the laptop. A traceback ends the process, and so fails the test."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", COMMANDS], **pipes, **laptop) as process:

        def run(*arguments):
            print(json.dumps(list(map(str, arguments))), file=process.stdin, flush=True)
            return Outcome(*json.loads(process.stdout.readline()))

        yield run


@pytest.fixture(scope="module")
def trained(shared_cluster):
    return shared_cluster.submit(TINY).wait()


def test_the_commands_drive_a_cluster(client, command, tmp_path):
    def run(*arguments):
        result = command(*arguments, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    for example in ("breakout-appo", "maze-experts", "study"):
        assert run("validate", ROOT / f"examples/{example}.yaml")["name"]
    job = run("submit", write_spec(tmp_path, ENDLESS))["id"]
    once(client.job(job), lambda status: status.steps > 0)
    assert run("profile", job)["phases"]
    steps = run("cancel", job)["steps"]
    run("resume", job, "--steps", steps + 128)
    assert run("wait", job)["state"] == run("status", job)["state"] == "succeeded"
    assert run("logs", job) and job in [each["id"] for each in run("jobs")]
    assert any(name.endswith("policy.safetensors") for name in run("download", job)["files"])
    assert run("delete", job) == {"deleted": [job]}


def test_the_commands_import_trust_and_fork_a_job_on_a_remote_cluster(client, command, tmp_path):
    spec = TINY | {"milestones": [128], "algorithm": TINY["algorithm"] | {"losses": ["idea:stamp"]}}
    first = run_serial(write_idea(tmp_path, spec=spec | {"code": "idea.py"}), tmp_path / "home")
    open_job(first.id, tmp_path / "home").download(copy := tmp_path / "copy", checkpoints=True)
    assert command("import", copy).out.strip() == first.id
    assert "--new-id" in command("import", copy).err
    assert not client.job(first.id).is_trusted
    for line in (["fork", first.id], ["resume", first.id, "--steps", 512]):
        assert f"levelfleet trust {first.id}" in command(*line).err

    assert command("trust", first.id).status == 0 and client.job(first.id).is_trusted
    fork = json.loads(command("fork", f"{first.id}@128", "--wait", "--json").out)
    assert (fork["state"], fork["forked_from"]) == ("succeeded", f"{first.id}@128")
    assert Path(fork["policy"]).read_bytes() == Path(first.policy).read_bytes()
    assert "those kept are 128, 384" in command("fork", f"{first.id}@256").err
    assert not any((client.home / "incoming").iterdir())


def test_the_client_uploads_a_policy_and_submits_each_family(client, laptop):
    result = subprocess.run(
        [sys.executable, "-c", SESSION, json.dumps(TINY)], capture_output=True, text=True, **laptop
    )
    assert result.returncode == 0, result.stderr
    states, card, refusal = json.loads(result.stdout)
    assert states == ["succeeded"] * 4 and "succeeded" in card
    assert "pandas" in refusal and "'.[cluster]'" in refusal


@pytest.mark.parametrize(
    "line",
    [
        "run examples/starpilot-ppo.yaml",
        "run examples/starpilot-ppo.yaml --serial",
        "up",
        "join",
        "benchmark",
        "play",
        "service check head",
        "report JOB",
        "video JOB",
        "export JOB",
    ],
)
def test_any_other_command_says_what_to_install(command, trained, line):
    words = line.replace("examples", str(ROOT / "examples")).split()
    result = command(*(trained.folder if w == "JOB" else w for w in words))
    assert result.status and "Traceback" not in result.err
    assert "pip install '.[cluster]'" in result.err.splitlines()[-1]


def test_specs_are_explained_without_minigrid(command, tmp_path):
    assert "clip_range" in command("list", "ppo").out
    for env, words in (("gym/MiniGrid-Empty-5x5-v0", "minigrid"), ("maze", "'procgen/maze'")):
        spec = write_spec(tmp_path, {"env": env})
        refusal = command("validate", spec)
        assert refusal.status == 2 and words in refusal.err


def test_the_supervisor_can_be_imported_where_libc_has_no_prctl():
    """As `doctor` does on macOS."""
    code = "import ctypes; ctypes.CDLL = lambda name: object; import levelfleet.cluster.supervisor"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_clients_distribution_is_the_whole_one_less_its_extra():
    *light, rest = FULL["project"]["dependencies"]
    assert CLIENT["project"]["dependencies"] == light
    for key in ("name", "version", "requires-python", "scripts"):
        assert CLIENT["project"][key] == FULL["project"][key]
    assert (
        CLIENT["tool"]["setuptools"]["package-data"] == FULL["tool"]["setuptools"]["package-data"]
    )
    linux = {"sys_platform": "linux", "platform_machine": "x86_64", "python_version": "3.12"}
    others = {"sys_platform": "darwin", "platform_machine": "aarch64", "python_version": "3.13"}
    marker = Requirement(rest).marker
    assert marker.evaluate(linux)
    assert not any(marker.evaluate(linux | {key: value}) for key, value in others.items())


def test_errors_know_the_modules_of_each_extra(owners):
    extras = FULL["project"]["optional-dependencies"]
    assert set(extras) == {*EXTRAS, "all", "dev"}
    assert Requirement(*extras["all"]).extras == set(EXTRAS) - {"cluster"}
    for extra, modules in EXTRAS.items():
        required = (Requirement(line) for line in extras[extra])
        names = {canonicalize_name(r.name) for r in required if not r.marker or r.marker.evaluate()}
        assert names - {"numpy"} == names & set().union(*(owners[module] for module in modules))
