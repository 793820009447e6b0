import asyncio
from contextlib import closing
from pathlib import Path

import rocksdict

from raftsched.limits import KIB
from raftsched.storage.rocks import StateStore
from tests.processes.rig import until

ROWS = 200_000


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def test_a_lookup_reads_little_of_a_file_whose_filter_the_cache_cannot_hold(tmp_path):
    path, cache = tmp_path / "state", rocksdict.Cache(64 * KIB)
    with closing(StateStore(path, cache, create=True)) as store:
        store.write({b"%09d" % (2 * n): b"value" for n in range(ROWS)})
        asyncio.run(store.sync())
        # The newest level's filters stay in memory, so the file must leave it.
        store.compact(eagerly=True)
        until(lambda: store._db.property_value("rocksdb.num-files-at-level0") == "0")
    with closing(StateStore(path, cache, create=False)) as store:
        numbers, before = range(0, 2 * ROWS, 1001), bytes_read()
        for n in numbers:
            assert store.get(b"%09d" % n) == (None if n % 2 else b"value")
        assert (bytes_read() - before) / len(numbers) < 32 * KIB
