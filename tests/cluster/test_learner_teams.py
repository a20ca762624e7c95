"""`resources.learners` on gloo, through the cluster."""

import os

import psutil
import pytest
import torch
from safetensors.torch import load_file

from levelfleet import run_serial
from levelfleet.transport.rendezvous import Rendezvous
from levelfleet.worker.learner.team import DistributedGroup
from tests.cluster.helpers import TINY, UPDATE, log_of, metrics, once

ALONE = TINY | {"precision": "float32", "resources": {"device": "cpu"}}
PAIR = ALONE | {"resources": {"device": "cpu", "learners": 2}}


def learners(status):
    return [worker for worker in status.workers if worker.role == "learner"]


@pytest.mark.slow
def test_two_learners_give_one_learners_update(client, tmp_path):
    alone, pair = run_serial(ALONE, tmp_path), client.submit(PAIR).wait()
    torch.testing.assert_close(load_file(pair.policy), load_file(alone.policy), atol=2e-5, rtol=0)
    for ours, theirs in zip(metrics(pair), metrics(alone), strict=True):
        for name in ("value_loss", "policy_loss", "grad_norm", "entropy"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_a_job_survives_the_loss_of_either_learner(client):
    job, steps = client.submit(PAIR | {"steps": "100M", "checkpoint_every": 0.2}), 0
    for rank in (1, 0):
        status = once(job, lambda s, steps=steps: s.checkpoint_steps > steps + 20 * UPDATE)
        team = learners(status)
        assert len(team) == 2
        psutil.Process(team[rank].pid).kill()
        once(job, lambda s, team=team: learners(s) and not set(learners(s)) & set(team))
        steps = job.status().steps
        assert steps >= status.checkpoint_steps
    once(job, lambda s: s.steps > steps + UPDATE and len(learners(s)) == 2)
    rows = metrics(job.cancel())
    assert [row["steps"] for row in rows] == [UPDATE * (n + 1) for n in range(len(rows))]
    assert "forming the learners' team again" in log_of(job)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_team_of_one_forms_through_the_weights_folder(device, tmp_path, monkeypatch):
    """On a single GPU, this is as much of NCCL as can be tried."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    store, tensor = Rendezvous(tmp_path.as_uri(), "key", lambda: None), torch.ones(3, device=device)
    team = DistributedGroup(store, 0, 1, host="127.0.0.1", check_stop=lambda: None, patience=0)
    team.all_reduce(tensor)
    assert tensor.tolist() == [1, 1, 1] and team.broadcast(b"lesson") == b"lesson"
    assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo"
