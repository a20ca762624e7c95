import os
import re
import subprocess
import sys

import onnx
import pytest

from levelfleet import Client, SpecError, load_policy, open_job
from levelfleet.store.home import Home
from tests.cluster.helpers import log_of, outcome_in, process_named
from tests.commands import attempt, succeeds
from tests.ideas import SOURCE, SPEC, UPDATE, versions_run, write_idea


def importers(*jobs):
    log = "\n".join(map(log_of, jobs))
    return set(re.findall(r"version (\d) is imported by (\d+)", log))


def test_each_job_keeps_the_code_that_it_was_submitted_with(client, tmp_path):
    first = client.submit(write_idea(tmp_path, version=1))
    first.wait()
    second = client.submit(write_idea(tmp_path, version=2))
    second.wait()
    assert (versions_run(first), versions_run(second)) == ({1}, {2})

    (tmp_path / "idea.py").unlink()
    first.resume(steps=4 * UPDATE)
    stranger = Client(client.address, Home(client.home).token(), home=tmp_path / "elsewhere")
    with stranger, pytest.raises(SpecError, match="set trust_code: true"):
        stranger.submit({"kind": "evaluate", "env": SPEC["env"], "policy": first.id})
    test = client.submit(
        {"kind": "evaluate", "env": SPEC["env"], "policy": first.id, "episodes": 4}
    )
    assert first.wait().steps == 4 * UPDATE and versions_run(first) == {1}
    test.wait()
    assert set(test.results()["length"]) == {3}

    pids = [pid for _, pid in importers(first, second, test)]
    assert len(set(pids)) == len(pids) >= 4
    coordinator = process_named(client.home, "coordinator")
    assert not any("libtorch" in each.path for each in coordinator.memory_maps())

    assert first.video(tmp_path / "first.gif").stat().st_size
    onnx.checker.check_model(first.export(tmp_path / "first.onnx"))
    assert load_policy(first.status().policy, trust_code=True).act([[0.0] * 4]).shape == (1,)

    # A job's folder repeats it, beside the running cluster and with equal bits.
    again = attempt("run", "--serial", f"{second.status().folder}/spec.json", "--home", client.home)
    assert again.status == 0 and f"--home {client.home}-2" in again.err
    (folder,) = client.home.with_name(f"{client.home.name}-2").glob("jobs/*")
    assert outcome_in(folder)[0] == outcome_in(second.status().folder)[0]
    assert versions_run(open_job(folder)) == {2}


def test_output_and_an_exception_lead_to_the_users_line(client, tmp_path):
    source = SOURCE + (
        "\n\ndef broken(features):\n"
        "    import warnings; warnings.warn('look out'); breakpoint()\n"
        "    os.system('echo from a child')\n"
        f"    return 1 / (os.getpid() == {os.getpid()}) * features.mean()\n"  # passes a trial here
    )
    spec = SPEC | {"algorithm": SPEC["algorithm"] | {"losses": ["idea:broken"]}}
    job = client.submit(write_idea(tmp_path, spec=spec, source=source))
    status, line = job.wait(check=False), source.count("\n")
    assert status.error == f"idea.py:{line} in broken: ZeroDivisionError: division by zero"
    assert status.error in succeeds("status", job.id, "--home", client.home)
    log = succeeds("logs", job.id, "--home", client.home)
    assert "attempt 2 " in log and "attempt 3 " not in log
    assert f'File "idea.py", line {line}' in log and "from a child" in log
    warnings = "".join(each.message for each in job.logs() if each.severity == "warning")
    assert f"idea.py:{line - 2}: UserWarning: look out" in warnings and "--serial" in warnings


SCRIPT = """
import sys
import gymnasium, numpy as np
from torch import nn
from levelfleet import Client

PAY = float(sys.argv[2])

class Coin(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.zeros(3, np.float32), PAY, False, False, {}

gymnasium.register("Coin-v0", Coin, max_episode_steps=4)

def small(features):
    return features.square().mean()

agent = {"envs": 2, "rollout": 8, "minibatches": 1, "losses": {small: {"weight": 0.5}}}
spec = {"env": "gym/Coin-v0", "algorithm": agent, "steps": 32}
network = lambda shape: nn.Linear(shape[0], 5)
print(Client(home=sys.argv[1]).submit(spec, {"network": network}).wait().mean_return)
"""


def test_a_script_passes_its_own_functions_and_envs(client, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    arguments = [sys.executable, "train.py", client.home, "2.5"]
    assert float(subprocess.check_output(arguments, cwd=tmp_path)) == 10


@pytest.mark.slow
def test_rllib_runs_the_snapshot_in_its_own_processes(client, tmp_path):
    agent = {"name": "rllib/ppo", "envs": 4, "rollout": 16, "epochs": 1, "minibatches": 2}
    spec = SPEC | {"algorithm": agent, "resources": {"actors": 1}}
    job = client.submit(write_idea(tmp_path, version=3, spec=spec))
    (tmp_path / "idea.py").unlink()
    job.wait()
    assert set(job.metrics()["episode_length"]) == {5}
