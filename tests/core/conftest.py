from pathlib import Path
from types import SimpleNamespace

import pytest

from levelfleet import run_serial

MAZES = {"id": "procgen/maze", "levels": "0-2"}


@pytest.fixture(scope="session")
def finished(tmp_path_factory, _own_environment):
    """A home with no cluster, and a job of each kind in it. Tests leave it as it is."""
    home = tmp_path_factory.mktemp("finished") / "a home"
    spec = {
        "name": "<script>alert(1)</script>",
        "env": {"id": "procgen/bigfish", "levels": "3-6", "max_episode_steps": 12},
        "algorithm": {"name": "ppo", "envs": 4, "rollout": 16, "epochs": 1, "minibatches": 1},
        "network": {"name": "nature", "hidden": 16},
        "steps": 256,
        "evaluation": {"every": 128, "sample": 4, "video": True},
    }
    train = run_serial(spec, home)
    search = {"name": "=1+1", "kind": "experts", "env": MAZES, "algorithm": {"refine_steps": 0}}
    experts = run_serial(search, home)
    replays = run_serial({"kind": "replays", "env": MAZES, "policy": experts.id}, home)
    return SimpleNamespace(home=Path(home), train=train, experts=experts, replays=replays)
