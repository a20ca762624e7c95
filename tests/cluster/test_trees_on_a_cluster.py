"""`tree_a2c` through a fault, a resume, an evaluation and a video."""

import psutil
import pytest

from levelfleet import gymnasium_env, load_policy, run_serial
from levelfleet.exporting.video import clip_of
from levelfleet.jobs.files import subject_of
from tests.cluster.helpers import log_of, once, outcome_in

ENV = {"id": "procgen/bigfish", "levels": "0-9", "max_episode_steps": 40}
TREES = {"name": "tree_a2c", "envs": 8, "rollout": 16, "trees": 2, "min_leaf": 8, "novelty": 0.1}
SPEC = {"env": ENV, "algorithm": TREES, "steps": 30 * 128, "checkpoint_every": 0.15}


@pytest.mark.slow
def test_a_killed_and_extended_job_equals_a_serial_one_and_plays_alike(client, tmp_path):
    job = client.submit(SPEC)
    status = once(job, lambda status: status.checkpoint_steps > 0)
    psutil.Process(next(each.pid for each in status.workers if each.role == "learner")).kill()
    job.wait()
    assert "died" in log_of(job) and "restored the checkpoint of step" in log_of(job)
    job.resume(steps=32 * 128)
    status = job.wait()
    serial = run_serial(SPEC | {"steps": 32 * 128}, tmp_path / "home")
    assert outcome_in(status.folder) == outcome_in(serial.folder)
    policy = load_policy(status.policy)
    assert policy.critic.size == 64

    test = {"kind": "evaluate", "env": ENV | {"levels": [20]}, "policy": job.id, "greedy": True}
    (result,) = client.submit(test).wait().results
    env = gymnasium_env(ENV["id"], levels=[20], max_episode_steps=40)
    frame, actions, total, ends = env.reset()[0], [], 0, []
    while not any(ends):
        actions += policy.act(frame[None], greedy=True).tolist()
        frame, reward, *ends, _ = env.step(actions[-1])
        total += reward
    assert result.returns == [total]
    assert list(clip_of(subject_of(job), 20, greedy=True).actions) == actions
