import pytest

from tests.core.rig import Partition


@pytest.fixture
def partition():
    return Partition()
