import pytest

from levelfleet import Client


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
