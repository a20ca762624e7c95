import os

import pytest

pytest.register_assert_rewrite("tests.cluster.helpers", "tests.core.helpers", "tests.commands")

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
    from levelfleet import run_serial
    from tests.cluster.helpers import STEADY, outcome_in

    spec = STEADY | {"resources": {"device": "cpu"}}
    return outcome_in(run_serial(spec, tmp_path_factory.mktemp("undisturbed")).folder)
