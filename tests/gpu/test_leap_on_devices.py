"""LEAP's learner on a device, and its planner as a graph."""

import pytest

from levelfleet import run_serial
from levelfleet.store.jobs import StoredJob
from tests.cluster.helpers import metrics
from tests.lava import FIELDS, TINY_LEAP


@pytest.mark.parametrize("encoder", ["dense", "attention"])
def test_actors_that_plan_play_alike_captured_and_eager(device, encoder, tmp_path, monkeypatch):
    spec = {
        "env": FIELDS,
        "algorithm": TINY_LEAP | {"encoder": encoder, "epsilon": 0.5, "rollout": 4, "rounds": 2},
        "steps": 96,
        "resources": {"device": device, "actor_device": device},
    }
    lines = []
    monkeypatch.setattr(StoredJob, "log", lambda job, severity, text, *more: lines.append(text))
    captured = metrics(run_serial(spec, tmp_path))
    monkeypatch.setenv("LEVELFLEET_CAPTURE", "eager")
    eager = metrics(run_serial(spec, tmp_path))
    assert "not captured" not in "\n".join(lines)
    assert captured[-1]["distance_loss"] == pytest.approx(eager[-1]["distance_loss"], rel=0.05)
