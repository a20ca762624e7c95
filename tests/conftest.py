import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from levelfleet import run_serial

pytest.register_assert_rewrite("tests.cluster.helpers", "tests.helpers", "tests.commands")

MAZES = {"id": "procgen/maze", "levels": "0-2"}
SHORT_TIMERS = {
    "LEVELFLEET_HEARTBEAT": "0.5",
    "LEVELFLEET_WORKER_TIMEOUT": "8",
    "LEVELFLEET_HEAD_TIMEOUT": "8",
    "LEVELFLEET_RETRY_DELAY": "0.1",
    "LEVELFLEET_FIRST_SLICE": "0.4",
}


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("LEVELFLEET_")]:
            patch.delenv(name)
        patch.setenv("LEVELFLEET_HOME", str(tmp_path_factory.mktemp("unused-home")))
        for name, seconds in SHORT_TIMERS.items():
            patch.setenv(name, seconds)
        yield


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """What the `STEADY` job gives when nothing goes wrong."""
    from tests.cluster.helpers import STEADY, outcome_in

    spec = STEADY | {"resources": {"device": "cpu"}}
    return outcome_in(run_serial(spec, tmp_path_factory.mktemp("undisturbed")).folder)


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
