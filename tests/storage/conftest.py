import pytest

from raftsched.storage.data_directory import DataDirectory
from raftsched.storage.memory import MemoryDisk


@pytest.fixture
def directory(tmp_path):
    disk = DataDirectory(tmp_path)
    yield disk
    disk.close()


@pytest.fixture(params=["rocksdb", "memory"])
def disk(request):
    """The simulated disk must obey the same contract as the real one."""
    disk = MemoryDisk() if request.param == "memory" else request.getfixturevalue("directory")
    disk.open_log(create=True).close()
    return disk
