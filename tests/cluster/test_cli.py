"""The commands, run as users run them."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from levelfleet import load_policy, load_spec
from levelfleet.client.serial import SerialRunner
from levelfleet.store.home import Home
from tests.cluster.helpers import ENDLESS, ROOT, TINY, command, write_spec


def test_the_commands_take_a_job_through_its_life(client, tmp_path):
    def ask(*arguments, status=0):
        done = command(*arguments, "--home", client.home, "--json", cwd=tmp_path)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    job = ask("submit", write_spec(tmp_path, ENDLESS), "--set", "name=1.10")["id"]
    assert ask("status", job)["name"] == "1.10"
    steps = ask("cancel", job)["steps"]
    assert ask("wait", job, status=1)["state"] == "cancelled"
    ask("resume", job, "--steps", steps + 128, "--set", "algorithm.entropy=0")
    result = ask("wait", job)
    assert result.keys() >= {"id", "state", "steps", "checkpoint_steps", "error", "workers"}
    assert (result["state"], result["steps"], result["error"]) == ("succeeded", steps + 128, None)
    assert ask("jobs")[-1]["id"] == job
    assert ask("logs", job)[-1]["message"] == "job succeeded"
    assert str(tmp_path / job / "policy.safetensors") in ask("download", job)["files"]
    assert load_policy(tmp_path / job / "policy.safetensors").metadata["steps"] == steps + 128
    assert "no job" in ask("status", "nope", status=2)["error"]
    assert job in command("--home", client.home, "jobs").stdout


@pytest.mark.parametrize("verb", ["validate", "run", "submit"])
def test_a_bad_spec_is_refused_before_anything_starts(tmp_path, verb):
    done = command(verb, write_spec(tmp_path, TINY | {"stpes": 1}), "--home", tmp_path / "home")
    assert done.returncode == 2
    assert done.stderr == "error: stpes: unknown key; did you mean 'steps'?\n"
    assert not (tmp_path / "home").exists()


def test_validate_prints_the_resolved_spec_and_imports_nothing_heavy(tmp_path):
    path = write_spec(tmp_path, TINY)
    arguments = [sys.executable, "-X", "importtime", "-m", "levelfleet", "validate", path]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert yaml.safe_load(done.stdout) == load_spec(path).to_dict()
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "ray", "grpc", "numpy", "procgen"}


def test_without_a_cluster_commands_say_how_to_start_one(tmp_path):
    done = command("cancel", "j0123456789", "--home", tmp_path)
    assert done.returncode == 1
    assert "no cluster is running" in done.stderr and "levelfleet up" in done.stderr


@pytest.mark.slow
def test_a_serial_run_prints_its_experts(tmp_path):
    spec = {"kind": "experts", "env": {"id": "procgen/maze", "levels": [0]}}
    done = command("run", write_spec(tmp_path, spec), "--serial", "--json", "--home", tmp_path)
    assert done.returncode == 0, done.stderr
    (expert,) = json.loads(done.stdout)["experts"]
    assert (expert["level"], expert["solved"], expert["return"]) == (0, True, 10)
    assert "1/1 levels solved" in done.stderr


@pytest.mark.slow
def test_doctor_says_how_to_get_redis(tmp_path):
    done = command("doctor", "--json", "--home", tmp_path, env={"PATH": str(tmp_path)})
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == 0
    assert all(checks[name]["verdict"] == "ok" for name in ("procgen", "ray", "gpu", "ports"))
    assert checks["redis"]["fix"] == "apt-get install redis-server"


@pytest.mark.slow
def test_the_benchmark_times_a_job_beside_its_simulator(tmp_path):
    options = ("--seconds", 2, "--cpus", 1, "--set", "network={name: mlp, hidden: 8, pool: 8}")
    done = command("benchmark", *options, "--json", env=os.environ | {"TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    rate = found["updates"] * 64 * found["rollout"] / found["seconds"]
    assert found["steps_per_second"] == pytest.approx(rate)
    assert found["seconds_for_25m_steps"] == pytest.approx(25e6 / rate)
    assert found["simulator_share"] == pytest.approx(rate / found["simulator_steps_per_second"])
    assert {worker["device"][:4] for worker in found["workers"]} == {
        "cuda" if found["gpus"] else "cpu"
    }
    assert any("the rollout was" in note for note in found["notes"]) == (found["rollout"] < 256)
    assert not list(tmp_path.glob("levelfleet-benchmark-*"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_examples_are_valid(path):
    assert load_spec(path).name == path.stem


@pytest.mark.slow
def test_resuming_a_run_that_never_ended_applies_its_changes(tmp_path):
    with SerialRunner.open(Home(tmp_path)) as runner:
        job = runner.submit(TINY)
    options = ("run", "--resume", job, "--serial", "--home", tmp_path, "--json", "--set")
    assert command(*options, "nonsense=1").returncode == 2
    assert json.loads(command(*options, "steps=128").stdout)["steps"] == 128
