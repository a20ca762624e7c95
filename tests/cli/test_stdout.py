"""Stdout holds a command's result and nothing else, whatever an env prints and however."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.cluster.helpers import write_spec

NOISES = ("from Python", "from the first stdout", "from C", "from a child", "at exit")
PROGRAM = """
import atexit, ctypes, os, sys
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
from levelfleet.cli import main

class Loud(CartPoleEnv):
    def __init__(self, breaks=False):
        print("from Python")
        print("from the first stdout", file=sys.__stdout__)
        ctypes.CDLL(None).printf(b"from C\\n")
        os.system("echo from a child")
        atexit.register(print, "at exit")
        assert not breaks
        super().__init__()

gymnasium.register("Loud-v0", Loud)
main()
"""


def stdout_of(folder, *arguments, status=0):
    spec = {"env": "gym/Loud-v0", "algorithm": {"envs": 2, "rollout": 8}, "steps": 16}
    command = [sys.executable, "-c", PROGRAM, *arguments, write_spec(folder, spec)]
    done = subprocess.run([*command, "--home", folder], capture_output=True, text=True)
    assert done.returncode == status and all(noise in done.stderr for noise in NOISES), done.stderr
    return done.stdout


def test_a_resolved_spec_comes_alone(tmp_path):
    printed = json.loads(stdout_of(tmp_path, "validate", "--json"))
    assert yaml.safe_load(stdout_of(tmp_path, "validate"))["env"]["id"] == "gym/Loud-v0"
    assert printed["env"]["id"] == "gym/Loud-v0"


def test_a_refusal_is_one_json_document(tmp_path):
    printed = stdout_of(tmp_path, "validate", "--json", "--set=env.options.breaks=true", status=2)
    assert "cannot be made" in json.loads(printed)["error"]


@pytest.mark.slow
def test_a_serial_run_prints_one_json_document(tmp_path):
    assert json.loads(stdout_of(tmp_path, "run", "--serial", "--json"))["state"] == "succeeded"
