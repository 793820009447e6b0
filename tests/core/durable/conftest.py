import pytest

from tests.core.durable.rig import Functions


@pytest.fixture
def f():
    """A partition in which the task `t` is running."""
    functions = Functions()
    functions.begin()
    return functions
