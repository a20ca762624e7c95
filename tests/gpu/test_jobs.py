"""A short serial job of every agent, captured against eager. These need the simulators."""

import json
from pathlib import Path

import pytest

from levelfleet import run_serial
from levelfleet.spec.agents import agent_names, agent_section
from levelfleet.store.jobs import StoredJob
from tests.gpu.conftest import no_cuda
from tests.helpers import RLLIB_AGENTS

FISH = {"id": "procgen/bigfish", "levels": "0-3", "max_episode_steps": 12}
CAPTURED = {"ppo", "appo", "impala", "ppg", "daac", "dqn", "pqn", "reptile"}
QUICK = CAPTURED | {"ppo_diayn"}
NAMES = sorted(set(agent_names()) - {"search", "leap", "tree_a2c", *RLLIB_AGENTS})
SMALL = {
    "envs": 4, "rollout": 16, "epochs": 1, "minibatches": 2, "batch": 16, "warm_up": 0,
    "policy_updates": 2, "inner_updates": 2, "aux_epochs": 1, "value_epochs": 1, "iterations": 2,
}  # fmt: skip


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in NAMES]
)
def test_a_captured_job_equals_an_eager_one(device, name, tmp_path, monkeypatch):
    options = {key: v for key, v in SMALL.items() if key in agent_section(name).model_fields}
    if name in ("bc", "ppo_pse"):
        replays = {
            "replays": run_serial({"kind": "replays", "env": FISH, "policy": "random"}, tmp_path).id
        }
        options |= replays if name == "bc" else {"pse": replays}
    network = {"name": "mlp", "pool": 8} if device == "cpu" else {"name": "impala"}
    spec = {
        "env": FISH,
        "algorithm": options | {"name": name},
        "network": network | {"hidden": 16},
        "steps": 192,
        "resources": {"device": device},
    }
    lines = []
    monkeypatch.setattr(StoredJob, "log", lambda job, severity, text, *more: lines.append(text))
    captured = Path(run_serial(spec, tmp_path).folder)
    monkeypatch.setenv("LEVELFLEET_CAPTURE", "eager")
    eager = Path(run_serial(spec, tmp_path).folder)

    log = "\n".join(lines)
    assert "the acting step is not captured" not in log
    assert name not in CAPTURED or "not captured" not in log
    assert name != "ppo_diayn" or "the update is not captured" in log
    for ours, theirs in zip(losses(captured), losses(eager), strict=True):
        assert ours == pytest.approx(theirs, rel=0.05, abs=1e-3)


@pytest.mark.gpu
@no_cuda
def test_the_main_job_stays_captured_with_cudnns_own_settings(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(StoredJob, "log", lambda job, severity, text, *more: lines.append(text))
    status = run_serial({"env": "procgen/starpilot", "steps": "200k"}, tmp_path)
    assert status.state == "succeeded" and "not captured" not in "\n".join(lines)
    assert json.loads(Path(status.folder, "versions.json").read_text())["device"] == "cuda"


def losses(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    kinds = ("loss", "entropy", "value", "grad_norm", "fitness")
    found = [{name: value for name, value in row.items() if name.endswith(kinds)} for row in rows]
    assert len(found) > 1 and all(found)
    return found
