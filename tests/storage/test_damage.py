import asyncio
import json
import shutil
from contextlib import closing
from random import Random

import pytest

from raftsched.errors import FailedPrecondition
from raftsched.node.identity import load_identity
from raftsched.storage.data_directory import DataDirectory
from raftsched.storage.interface import FORMAT_VERSION, StorageError
from raftsched.storage.rocks import LogStore


def fill(store, count=200):
    random = Random(0)
    for number in range(count):
        store.write({b"%04d" % number: random.randbytes(200)})
    asyncio.run(store.sync())


def flip_a_byte(content):
    place = len(content) // 3
    return content[:place] + bytes([content[place] ^ 0xFF]) + content[place + 1 :]


def damage(directory, pattern, change):
    path = max(directory.glob(pattern), key=lambda path: path.stat().st_size)
    path.write_bytes(change(path.read_bytes()))


def crashed_log(tmp_path, unsynced=()):
    """A copy taken while the store is open is what kill -9 would leave."""
    with closing(LogStore(tmp_path / "live", create=True)) as store:
        fill(store)
        store.write(dict.fromkeys(unsynced, b"value"))
        return shutil.copytree(tmp_path / "live", tmp_path / "crashed")


@pytest.mark.parametrize(
    "change",
    [flip_a_byte, lambda wal: wal[: len(wal) // 2], lambda wal: b""],
    ids=["flipped", "truncated", "emptied"],
)
def test_a_log_that_lost_synced_writes_is_refused_every_time(tmp_path, change):
    path = crashed_log(tmp_path)
    damage(path, "*.log", change)
    for _ in range(2):
        with pytest.raises(StorageError):
            LogStore(path, create=False)


def test_a_torn_write_that_was_never_synced_is_no_damage(tmp_path):
    path = crashed_log(tmp_path, unsynced=[b"torn"])
    damage(path, "*.log", lambda wal: wal[:-3])
    with closing(LogStore(path, create=False)) as store:
        assert len(list(store.freeze())) == 200


def test_a_damaged_block_fails_a_scan_instead_of_ending_it(directory, tmp_path):
    with closing(directory.open_state(1, create=True)) as store:
        fill(store)
    damage(tmp_path / "state/1", "*.sst", flip_a_byte)
    with closing(directory.open_state(1, create=False)) as store:
        with pytest.raises(StorageError):
            list(store.scan(b"0", b"9"))
        with pytest.raises(StorageError):
            store.get_many([b"%04d" % number for number in range(200)])


def test_a_data_directory_serves_one_node_at_a_time(directory, tmp_path):
    with pytest.raises(FailedPrecondition, match="is locked"):
        DataDirectory(tmp_path)
    directory.close()
    DataDirectory(tmp_path).close()


def test_a_newer_format_is_refused_by_name(directory):
    directory.write_identity(json.dumps({"format_version": FORMAT_VERSION + 1, "x": 1}).encode())
    with pytest.raises(FailedPrecondition, match=f"has format {FORMAT_VERSION + 1}"):
        load_identity(directory, Random(0))


@pytest.mark.parametrize(
    "change", [flip_a_byte, lambda text: b"", lambda text: text.replace(b'"node":', b'"node":1')]
)
def test_a_damaged_identity_is_refused(directory, tmp_path, change):
    assert load_identity(directory, Random(0)) == load_identity(directory, Random(1))
    damage(tmp_path, "identity.json", change)
    with pytest.raises(FailedPrecondition, match="damaged"):
        load_identity(directory, Random(0))


def test_data_without_an_identity_is_not_taken_for_a_new_node(directory):
    directory.open_state(1, create=True).close()
    with pytest.raises(FailedPrecondition, match=r"no identity\.json"):
        load_identity(directory, Random(0))
