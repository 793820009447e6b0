import contextlib
import uuid

import pytest

import raftsched
from tests.worker.scripted import ScriptedNode


@pytest.fixture
def make_node():
    with contextlib.ExitStack() as nodes:
        yield lambda: nodes.enter_context(ScriptedNode())


@pytest.fixture
def node(make_node):
    return make_node()


@pytest.fixture
def app(endpoints):
    """An app with no handlers yet, in a tenant of its own on the real cluster."""
    app = raftsched.App(endpoints, tenant=f"worker-{uuid.uuid4().hex}")
    with app.client:
        yield app
