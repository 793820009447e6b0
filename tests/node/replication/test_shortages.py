"""A lack of a resource stops a replica for a while, and is never damage."""

import asyncio
import errno
import os
import resource
from contextlib import closing

import pytest

from raftsched.errors import Unavailable
from raftsched.storage.data_directory import DataDirectory
from raftsched.storage.files import is_shortage
from raftsched.storage.interface import StorageError
from tests.gateway.rig import on_cluster
from tests.node.recovery.rig import lose

NO_FILES = StorageError(f"IO error: While open a file: {os.strerror(errno.EMFILE)}")
NO_ROOM = StorageError(f"IO error: While appending to file: {os.strerror(errno.ENOSPC)}")
NO_THREADS = RuntimeError("can't start new thread")


@pytest.mark.parametrize("error", [NO_FILES, NO_ROOM, MemoryError(), NO_THREADS])
@pytest.mark.parametrize("part", ["state", "log"])
@pytest.mark.parametrize("nodes", [1, 3])
@on_cluster(partitions=1)
async def test_the_same_replica_goes_on_with_its_data(rig, nodes, part, error):
    await rig.submit("before")
    node = rig.leader_of(1).node
    replicas = dict(node.identity.replicas)
    if part == "log":
        node.replicas._log_failed(error)
    else:
        node.replicas.groups[1].fail(error)
    await asyncio.sleep(5)
    assert node.identity.replicas == replicas and node.replicas.groups.keys() == replicas.keys()
    await rig.submit("after")
    assert {task.id for task in await rig.list_all()} == {"before", "after"}


@on_cluster(partitions=1)
async def test_a_recovery_waits_for_such_a_replica_and_does_not_delete_it(rig):
    def refuse(group, create):
        raise NO_FILES

    survivor, *lost = rig.machines
    survivor.disk.open_state = refuse
    survivor.node.replicas.groups[1].fail(NO_FILES)
    await lose(rig, *lost)
    with pytest.raises(Unavailable, match="cannot open yet"):
        await rig.call("RecoverCluster", dry_run=True)
    del survivor.disk.open_state
    await rig.until(lambda: 1 in survivor.node.replicas.groups)


def test_what_rocksdb_says_without_descriptors_is_told_from_damage(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with closing(DataDirectory(tmp_path)) as disk:
        disk.open_state(1, create=True).close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            with pytest.raises(StorageError) as short:
                disk.open_state(1, create=False)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        disk.open_state(1, create=False).close()
        (tmp_path / "state/1/CURRENT").write_bytes(b"noise")
        with pytest.raises(StorageError) as damage:
            disk.open_state(1, create=False)
    assert is_shortage(short.value) and not is_shortage(damage.value)
