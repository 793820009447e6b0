import pytest

import raftsched


@pytest.fixture
def app():
    return raftsched.App()


@pytest.fixture
def cluster(app):
    with raftsched.testing.cluster(app) as running:
        yield running


@pytest.fixture
def ran():
    """A list to which steps add their effects."""
    return []
