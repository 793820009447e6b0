import pytest

import raftsched
from raftsched.ids import new_id


@pytest.fixture
def client(endpoints):
    """A client of the real cluster, with a tenant of its own."""
    with raftsched.Client(endpoints, tenant=new_id()) as client:
        yield client
