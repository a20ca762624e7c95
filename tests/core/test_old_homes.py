"""What earlier releases stored still opens. Each folder in tests/data was written by one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from levelfleet import load_policy
from levelfleet.client.serial import SerialRunner
from levelfleet.cluster.home import Home
from levelfleet.versions import env_build


def test_a_home_with_the_first_store_is_migrated_evaluated_and_resumed(tmp_path):
    home = shutil.copytree(Path(__file__).parents[1] / "data/home-store-1", tmp_path / "home")
    (job,) = (folder.name for folder in (home / "jobs").iterdir())
    with SerialRunner.open(Home(home)) as runner:
        status = runner.status(job)
        assert (status.state, status.steps) == ("succeeded", 8)
        policy = load_policy(status.policy)
        assert policy.act(np.zeros((1, 64, 64, 3), np.uint8)).shape == (1,)

        env = {"id": "procgen/maze", "levels": [4, 5], "max_episode_steps": 3}
        evaluation = runner.submit({"kind": "evaluate", "policy": job, "env": env})
        assert [r.held_out for r in runner.run(evaluation, print).results] == [False, True]

        if policy.metadata["env_build"] != env_build("procgen"):
            pytest.skip("its checkpoint is from Procgen's other build")
        runner.resume(job, {"steps": 16})
        status = runner.run(job, print)
        assert (status.state, status.steps) == ("succeeded", 16)
        sql = "SELECT 1 FROM logs WHERE message = 'restored the checkpoint of step 8'"
        assert runner.ledger.store.one(sql)
