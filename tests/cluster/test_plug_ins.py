"""A job kind, an env family, a part and an agent without a network, all from another package."""

from pathlib import Path

from benchmarks.common import plug_ins
from levelfleet import Client, load_policy
from tests.cluster.helpers import metrics
from tests.plugin import toy_agent_options, toy_family, toy_kind

CORRIDOR = {"id": "toy/corridor", "levels": "0-3", "max_episode_steps": 20}
JOBS = {
    "part": {
        "env": CORRIDOR,
        "algorithm": {"name": "ppo", "envs": 4, "rollout": 32, "action_guess": True},
        "steps": 256,
        "evaluation": {"sample": 4},
    },
    "table": {
        "env": {"id": "gym/FrozenLake-v1", "options": {"is_slippery": False}},
        "algorithm": "tabular_q",
        "steps": 4096,
        "evaluation": {"greedy": True, "episodes": 2},
    },
    "census": {"kind": "census", "of": "$table"},
}


def test_a_cluster_runs_what_plug_ins_add(tmp_path):
    entry_points = "".join(each.ENTRY_POINTS for each in (toy_agent_options, toy_family, toy_kind))
    with plug_ins(entry_points), Client.local(tmp_path, cpus=2, gpus=0) as client:
        part, table, census = client.submit({"jobs": JOBS}).wait().jobs
        assert load_policy(table.policy).weights()["q"].shape == (16, 4)
    assert metrics(part)[-1]["action_guess_loss"] > 0
    assert {score.split for score in part.scores} == {"train", "held_out"}
    assert all(score.normalised == (score.mean - 5) / 5 for score in part.scores)
    assert table.scores[-1].mean == 1
    assert Path(census.folder, "count-0.txt").read_text() == "64"
