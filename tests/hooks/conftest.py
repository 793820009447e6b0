import uuid

import pytest

import raftsched


@pytest.fixture
def real_app(endpoints):
    """An app with no handlers yet, in a tenant of its own on the real cluster."""
    app = raftsched.App(endpoints, tenant=f"hooks-{uuid.uuid4().hex}")
    with app.client:
        yield app
