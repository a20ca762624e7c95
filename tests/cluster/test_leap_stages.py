"""LEAP's two stages on a cluster."""

from pathlib import Path

import psutil
import pytest

from tests.cluster.helpers import log_of, metrics, once, weights
from tests.lava import FIELDS, TINY_LEAP


@pytest.mark.slow
def test_it_survives_its_learner_and_is_resumed_and_evaluated(client):
    spec = {
        "env": FIELDS,
        "algorithm": TINY_LEAP | {"vae_share": 0.1, "warm_up": 200},
        "steps": 5120,
        "milestones": [512],
        "checkpoint_every": 0.05,
        "resources": {"actors": 1},
        "evaluation": {"sample": 4, "video": True, "suites": {"train": {}}},
    }
    job = client.submit(spec)
    status = once(job, lambda status: status.checkpoint_steps > 512, 240)
    psutil.Process(next(each.pid for each in status.workers if each.role == "learner")).kill()
    before = weights(job.wait().policy)
    assert "died" in log_of(job) and "restored the checkpoint of step" in log_of(job)

    job.resume(5760, {"algorithm.vae_share": 1})
    status = job.wait()
    assert [row["stage"] for row in metrics(status)] == [1] * 8 + [2] * 82
    (milestone,) = Path(status.folder, "milestones").glob("*512.safetensors")
    frozen, after = weights(milestone), weights(status.policy)
    assert all(after[name] == frozen[name] for name in after if name.startswith("vae."))
    assert after != before
    assert list(Path(status.folder, "videos").glob("*05760.mp4"))

    test = {"kind": "evaluate", "policy": job.id, "env": FIELDS | {"levels": "0-7"}}
    for changes in ({}, {"subgoals": 0}):
        (score,) = client.submit(test | {"acting_options": changes}).wait().scores
        assert (score.steps, score.episodes, score.split) == (5760, 8, "train")
