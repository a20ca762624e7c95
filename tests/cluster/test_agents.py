"""Every agent, and the example plug-in, through the cluster."""

import json

import numpy as np
import pytest

from levelfleet import load_policy
from levelfleet.spec.agents import agent_names, agent_section
from tests.cluster.helpers import ROOT, command, log_of, metrics, weights
from tests.helpers import RLLIB_AGENTS
from tests.toys import SMALLEST

FISH = {"id": "procgen/bigfish", "levels": "0-3", "max_episode_steps": 12}
NETWORK = {"name": "mlp", "hidden": 8, "pool": 8}


@pytest.fixture(scope="module")
def replays(shared_cluster):
    return shared_cluster.submit({"kind": "replays", "env": FISH, "policy": "random"}).wait().id


@pytest.mark.parametrize("name", sorted(set(agent_names()) - {"search", "leap", *RLLIB_AGENTS}))
def test_train_checkpoint_resume_load_and_evaluate(client, replays, name):
    options = {key: v for key, v in SMALLEST.items() if key in agent_section(name).model_fields}
    options |= {"bc": {"replays": replays}, "ppo_pse": {"pse": {"replays": replays}}}.get(name, {})
    spec = {"env": FISH, "algorithm": options | {"name": name}, "steps": 128}
    spec |= {"network": NETWORK} if agent_section(name).has_network else {}
    job = client.submit(spec | {"resources": {"actors": 1}})
    before = weights(job.wait().policy)
    job.resume(steps=256)
    status = job.wait()
    assert "restored the checkpoint of step 128" in log_of(job)
    assert [row["steps"] for row in metrics(status)] == [64, 128, 192, 256]
    assert weights(status.policy) != before
    actions = load_policy(status.policy).act(np.zeros((3, 64, 64, 3), np.uint8))
    assert actions.shape == (3,) and 0 <= actions.min() <= actions.max() < 15
    evaluation = {"kind": "evaluate", "policy": job.id, "env": FISH | {"levels": [9, 10]}}
    results = client.submit(evaluation | {"adapt": int(name == "reptile")}).wait().results
    assert [(r.level, len(r.returns), r.held_out) for r in results] == [(9, 1, True), (10, 1, True)]


def test_the_example_plug_in_is_listed_and_learns(client):
    listed = json.loads(command("list", "--json").stdout)
    agents, networks, envs = (
        {e["name"]: e for e in listed[k]} for k in ("agents", "networks", "envs")
    )
    assert agents["awr"]["options"]["temperature"] == 1 and "gated" in networks
    assert "gym/Homing-v0" in envs["gym"]["ids"]
    first, *_, last = metrics(client.submit(ROOT / "examples/plugin/job.yaml").wait())
    assert first["episode_completed"] < 0.6 and last["episode_completed"] > 0.95
    assert last["final_info/distance"] < 0.2


def test_list_shows_options_and_refuses_an_unknown_name():
    assert "max_kl=0.01" in command("list", "trpo").stdout
    refused = command("list", "trop")
    assert refused.returncode == 2 and "did you mean 'trpo'" in refused.stderr
