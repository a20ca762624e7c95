import os

import pytest

from levelfleet import Client

SHORT_TIMERS = {"HEARTBEAT": 0.5, "WORKER_TIMEOUT": 8, "HEAD_TIMEOUT": 8, "RETRY_DELAY": 0.1}


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("LEVELFLEET_")]:
            patch.delenv(name)
        patch.setenv("LEVELFLEET_HOME", str(tmp_path_factory.mktemp("unused-home")))
        for name, seconds in SHORT_TIMERS.items():
            patch.setenv(f"LEVELFLEET_{name}", str(seconds))
        yield


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory, _own_environment):
    with Client.local(tmp_path_factory.mktemp("home") / "a home", cpus=2, gpus=0) as client:
        yield client


@pytest.fixture
def client(shared_cluster):
    """The shared cluster, with no job running."""
    yield shared_cluster
    for job in shared_cluster.jobs():
        if not job.done:
            shared_cluster.job(job.id).cancel()
