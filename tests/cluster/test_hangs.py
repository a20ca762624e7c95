"""An env that never returns, in a worker whose heartbeats go on."""

import threading
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

from levelfleet import Client
from tests.cluster.helpers import ROOT, log_of
from tests.toys import Lever


class Trap(Lever):
    """An episode takes two steps, and the first to finish one is caught. A probe takes one."""

    def __init__(self, bait):
        self.bait, self.plays = Path(bait), 0

    def play(self, action):
        self.plays += 1
        if self.plays > 1 and self.bait.exists():
            self.bait.unlink()
            threading.Event().wait()
        return super().play(action)[0], self.plays % 2 == 0


@pytest.fixture
def trap(tmp_path, monkeypatch):
    package = tmp_path / "trap-0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: trap\nVersion: 0\n")
    (package / "entry_points.txt").write_text(
        "[levelfleet.envs]\nTrap-v0 = tests.cluster.test_hangs:Trap\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    monkeypatch.setitem(gymnasium.registry, "Trap-v0", EnvSpec("Trap-v0", Trap))
    (tmp_path / "bait").touch()
    return {"id": "gym/Trap-v0", "options": {"bait": str(tmp_path / "bait")}}


@pytest.mark.slow
def test_a_worker_whose_env_hangs_is_replaced_in_training_and_in_an_evaluation(
    trap, tmp_path, monkeypatch
):
    monkeypatch.setenv("LEVELFLEET_HANG_TIMEOUT", "10")
    spec = {"env": trap, "algorithm": {"envs": 4, "rollout": 16, "minibatches": 2}, "steps": 128}
    with Client.local(tmp_path / "home", cpus=1, gpus=0) as client:
        job = client.submit(spec)
        assert job.wait(timeout=200).steps == 128
        log = log_of(job)
        (tmp_path / "bait").touch()
        job = client.submit({"kind": "evaluate", "policy": job.id, "env": trap, "episodes": 100})
        assert job.wait(timeout=200).scores[0].episodes == 100
        assert "has made no step for 10 s" in log_of(job)
    assert "has made no step for 10 s" in log and "threading.Event().wait()" in log
    assert "takes over shards" in log and "attempt 2" not in log
