from pathlib import Path

import psutil
import pytest

from levelfleet import load_policy
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.policies.playing import play
from levelfleet.spec.envs import resolve_env
from tests.cluster.helpers import log_of, metrics, once

POLE = {"id": "gym/CartPole-v1", "max_episode_steps": 120}


@pytest.mark.slow
def test_nec_outlives_its_learner_is_extended_and_plays_from_its_file(client):
    spec = {"env": POLE, "algorithm": "nec", "steps": 8 * 1024, "checkpoint_every": 0.1}
    job = client.submit(spec | {"evaluation": {"episodes": 2, "video": True}})
    status = once(job, lambda status: status.checkpoint_steps > 0, seconds=300)
    psutil.Process(next(each.pid for each in status.workers if each.role == "learner")).kill()
    before = metrics(job.wait())
    assert "died" in log_of(job) and "restored the checkpoint of step" in log_of(job)
    # The tables were in the checkpoint, and the replay buffer was not.
    assert [row["table_rows"] for row in before] == [1024 * n for n in range(1, 9)]
    assert before[-1]["replay_size"] < 8 * 1024

    job.resume(steps=10 * 1024)
    status = job.wait()
    assert metrics(status)[-1]["replay_size"] == before[-1]["replay_size"] + 2 * 1024
    assert any(Path(status.folder, "videos").rglob("*.mp4"))

    evaluation = {"kind": "evaluate", "policy": job.id, "env": POLE | {"levels": "0-4"}}
    results = client.submit(evaluation | {"episodes": 1, "greedy": True}).wait().results
    starts, policy = [Start(level, 0) for level in range(5)], load_policy(status.policy)
    played = play(policy, resolve_env(POLE), starts, PlaySettings(greedy=True))
    returns = [result.returns[0] for result in results]
    assert returns == [episode.raw_return for episode, _ in played] and sum(returns) > 5 * 60
