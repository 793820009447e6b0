import asyncio
from contextlib import closing
from random import Random

import pytest

from raftsched.core.machine.write_back import WriteBack
from raftsched.storage.interface import StorageError
from raftsched.storage.raft_log import RaftLog


@pytest.mark.parametrize("wrap", [lambda store: store, WriteBack], ids=["bare", "write-back"])
def test_a_store_acts_as_a_sorted_dictionary(disk, wrap):
    random, model = Random(0), {}

    def key():
        return bytes(random.choices(b"\0a\xfe", k=random.randint(1, 3)))

    with closing(wrap(disk.open_state(1, create=True))) as store:
        for step in range(300):
            changes = {key(): random.choice([None, b"", random.randbytes(3)]) for _ in range(3)}
            store.write(changes)
            model = {k: v for k, v in (model | changes).items() if v is not None}
            if step % 100 == 50:
                asyncio.run(store.sync())
            start, end = key(), key()
            assert store.get(start) == model.get(start)
            assert store.get_many([end, start, end]) == [model.get(k) for k in (end, start, end)]
            expected = sorted(item for item in model.items() if start <= item[0] < end)
            assert list(store.scan(start, end)) == expected
            assert list(store.scan_back(start, end)) == expected[::-1]


def test_a_frozen_view_ignores_later_writes(disk):
    with closing(disk.open_state(1, create=True)) as store:
        store.write({b"a": b"1", b"b": b"2"})
        frozen = store.freeze()
        store.write({b"b": None, b"c": b"3"})
        assert list(frozen) == [(b"a", b"1"), (b"b", b"2")]


def test_what_was_synced_is_there_on_opening_and_gone_on_creating(disk):
    with closing(disk.open_state(1, create=True)) as store:
        store.write({b"a": b"1", b"b": b"2"})
        asyncio.run(store.sync())
        unfinished = store.freeze()
        next(unfinished)
    with closing(disk.open_state(1, create=False)) as store:
        assert store.get(b"a") == b"1"
    with closing(disk.open_state(1, create=True)) as store:
        assert store.get(b"a") is None


def test_a_missing_store_is_not_silently_made(disk):
    disk.open_state(1, create=True).close()
    disk.remove_state(1)
    with pytest.raises(StorageError, match="missing"):
        disk.open_state(1, create=False)


def test_groups_share_the_log_store_without_touching_each_other(disk):
    with closing(disk.open_log(create=False)) as store:
        first, second = RaftLog(store, 1), RaftLog(store, 256)
        for log in first, second:
            store.write(log.changes([], [(i, 1, b"old") for i in range(254, 259)], (1, 7)))
        store.write(first.changes([range(254, 255), range(256, 259)], [(256, 2, b"")], (2, None)))
        assert first.read_entries() == [(255, 1, b"old"), (256, 2, b"")]
        assert first.read_ballot() == (2, None)
        store.write(first.erasure())
        assert (first.read_entries(), first.read_ballot()) == ([], (0, None))
        assert (len(second.read_entries()), second.read_ballot()) == (5, (1, 7))
        store.write(second.changes([range(256, 257)], [], None))
        with pytest.raises(StorageError, match="gap"):
            second.read_entries()
