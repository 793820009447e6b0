import gc

import pytest

from raftsched.local_cluster import LocalCluster


def pytest_collection_finish():
    """Keeps the garbage collector from walking all the collected tests again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def endpoints(tmp_path_factory):
    """A real one-node cluster that tests share. Each keeps to its own tenant or queue."""
    with LocalCluster(tmp_path_factory.mktemp("cluster"), nodes=1) as cluster:
        yield cluster.endpoints
