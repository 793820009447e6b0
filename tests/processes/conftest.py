import pytest

import raftsched
from raftsched.local_cluster import LocalCluster


@pytest.fixture
def cluster(tmp_path):
    """Three nodes that the test may break."""
    with LocalCluster(tmp_path, nodes=3) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with raftsched.Client(cluster.endpoints, tenant="default", timeout=30) as client:
        yield client
