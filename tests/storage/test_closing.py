import os

import rocksdict

from raftsched.limits import KIB
from raftsched.storage.rocks import RocksStore, StateStore, new_block_cache


def flush_overlapping_files(store, size):
    for _ in range(4):
        store.write({b"%04d" % number: os.urandom(KIB) for number in range(size // KIB)})
        store._db.flush(True)


def test_closing_a_store_does_not_wait_for_the_compaction_of_another(tmp_path):
    options = rocksdict.Options(raw_mode=True)
    options.set_disable_auto_compactions(True)
    options.set_writable_file_max_buffer_size(8 * KIB)
    busy = RocksStore(tmp_path / "busy", options, create=True, wal=False)
    flush_overlapping_files(busy, 2000 * KIB)
    busy.close()
    options.set_disable_auto_compactions(False)
    options.set_ratelimiter(100 * KIB, 100_000, 10)  # Its compaction now takes 20 s.
    busy = RocksStore(tmp_path / "busy", options, create=False, wal=False)
    queued = StateStore(tmp_path / "queued", new_block_cache(), create=True)
    flush_overlapping_files(queued, 2 * KIB)

    queued.close()

    assert busy._db.property_int_value("rocksdb.num-running-compactions") == 1
    busy.close()
