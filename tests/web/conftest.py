import pytest

import raftsched
from raftsched.ids import new_id


@pytest.fixture
def client(endpoints):
    with raftsched.Client(endpoints, tenant=new_id()) as client:
        yield client


@pytest.fixture
def site(endpoints):
    host, port = endpoints.split(":")
    return f"http://{host}:{int(port) + 2}"
