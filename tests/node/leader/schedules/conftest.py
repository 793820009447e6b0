from datetime import UTC, datetime

import pytest

import raftsched
from jepsen.simulator.audit import audit

START = datetime(2030, 1, 7, 8, tzinfo=UTC)  # a Monday


@pytest.fixture
def app():
    """`job` notes when it ran. No worker serves the type `unserved`."""
    app = raftsched.App()
    app.ran = []

    @app.task
    def job(fails=False, note=None):
        app.ran.append(((app.cluster.now - START).total_seconds(), note))
        if fails:
            raise raftsched.PermanentError("as asked")

    return app


@pytest.fixture
def cluster(app):
    with raftsched.testing.cluster(app, start=START) as app.cluster:
        yield app.cluster
        store = app.cluster._machine.node.replicas.running(1).store
        assert list(audit(dict(store.freeze()))) == []


@pytest.fixture
def client(cluster):
    return cluster.client
