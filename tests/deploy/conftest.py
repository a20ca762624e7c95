import pytest

from tests.deploy.hosts import Network


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    return Network(tmp_path_factory.mktemp("network"))
