"""The RocksDB stores: one for each replica's state, and one for all of a node's Raft logs."""

import asyncio
import os
import struct
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any
from weakref import WeakSet

import rocksdict

from raftsched.concurrency import reject, resolve
from raftsched.limits import KIB, MIB
from raftsched.storage import open_files
from raftsched.storage.interface import Changes, StorageError
from raftsched.storage.sync_thread import SyncThread

BLOCK_CACHE_BYTES = 48 * MIB
STATE_MEMTABLE_BYTES = 8 * MIB
LOG_MEMTABLE_BYTES = 16 * MIB
# RocksDB would keep every table file open, so the node's share of descriptors is divided among this
# many stores.
_STORES_A_NODE = 16

# RocksDB's defaults, and the values with which it pushes every file down soon after it is written.
_USUAL_COMPACTION = {"ttl": str(30 * 24 * 3600), "level0_file_num_compaction_trigger": "4"}
_EAGER_COMPACTION = {"ttl": "1", "level0_file_num_compaction_trigger": "1"}


def new_block_cache() -> rocksdict.Cache:
    return rocksdict.Cache(BLOCK_CACHE_BYTES)


def _spelled(path: Path) -> str:
    """rocksdict encodes a path as UTF-8, whatever the locale by which Python decoded it."""
    return os.fsencode(path).decode()


class RocksStore:
    """A `Store` on RocksDB. It turns rocksdict's bare exceptions into StorageError."""

    def __init__(self, path: Path, options: rocksdict.Options, *, create: bool, wal: bool) -> None:
        self._path = path
        options.create_if_missing(create)
        options.set_max_open_files(open_files.shares().tables // _STORES_A_NODE)
        options.set_keep_log_file_num(2)
        options.set_max_log_file_size(MIB)
        options.set_stats_dump_period_sec(0)
        self._write_options = rocksdict.WriteOptions()
        self._write_options.disable_wal = not wal  # type: ignore[assignment,method-assign]
        self._frozen: WeakSet[Generator[tuple[bytes, bytes], None, None]] = WeakSet()
        self._sync_thread = SyncThread()
        # rocksdict would make a new database in place of one that has vanished.
        if not create and not (path / "CURRENT").exists():
            raise StorageError(f"{path} is missing")
        try:
            # Naming the column family keeps rocksdict from loading options saved on disk.
            self._db: Any = rocksdict.Rdict(_spelled(path), options, {"default": options})
        except Exception as error:
            raise self._failure(error) from error

    def get(self, key: bytes) -> bytes | None:
        try:
            return self._db.get(key)  # type: ignore[no-any-return]
        except Exception as error:
            raise self._failure(error) from error

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        try:
            return self._db.get(keys)  # type: ignore[no-any-return]
        except Exception as error:
            raise self._failure(error) from error

    def scan(self, start: bytes, end: bytes) -> Generator[tuple[bytes, bytes], None, None]:
        # The bound keeps a seek from wading through tombstones past the range. RocksDB does not
        # copy it, so `end` must stay referenced while the cursor lives.
        bounded = rocksdict.ReadOptions()
        bounded.set_iterate_upper_bound(end)
        try:
            cursor = self._db.iter(bounded)
            cursor.seek(start)
            while cursor.valid():
                yield cursor.key(), cursor.value()
                cursor.next()
            cursor.status()  # A damaged block ends the scan as if it were complete.
        except Exception as error:
            raise self._failure(error) from error

    def scan_back(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        # rocksdict's `set_iterate_lower_bound` sets the upper bound, so `start` is checked here.
        bounded = rocksdict.ReadOptions()
        bounded.set_iterate_upper_bound(end)
        try:
            cursor = self._db.iter(bounded)
            cursor.seek_to_last()
            while cursor.valid() and (key := cursor.key()) >= start:
                yield key, cursor.value()
                cursor.prev()
            cursor.status()
        except Exception as error:
            raise self._failure(error) from error

    def freeze(self) -> Iterator[tuple[bytes, bytes]]:
        # A cursor sees the database as it was when the cursor was made, at the first item.
        items = self.scan(b"", b"\xff")
        self._frozen.add(items)
        return chain(list(islice(items, 1)), items)

    def write(self, changes: Changes) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        put, delete = batch.put, batch.delete
        for key, value in changes.items():
            if value is None:
                delete(key)
            else:
                put(key, value)
        try:
            self._db.write(batch, self._write_options)
        except Exception as error:
            raise self._failure(error) from error

    def begin_sync(self, on_done: Callable[[Exception | None], None]) -> None:
        self._sync_thread.run(self._sync, partial(self._report, on_done))

    async def sync(self) -> None:
        synced: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.begin_sync(lambda error: reject(synced, error) if error else resolve(synced, None))
        await synced

    def close(self) -> None:
        self._sync_thread.close()
        for items in self._frozen:
            items.close()  # An open cursor would keep the database locked.
        try:
            with self._compaction_unqueued():
                self._db.close()
        except Exception as error:
            raise self._failure(error) from error

    @contextmanager
    def _compaction_unqueued(self) -> Iterator[None]:
        """Lends the process more compaction threads, so that a queued compaction ends at once.

        Closing waits until this store's compaction has begun, and has seen that it is cancelled.
        All stores share one thread, so that could take as long as another store's compaction.
        """
        if not self._db.property_int_value("rocksdb.compaction-pending"):
            yield
            return
        shared = rocksdict.Env()
        shared.set_background_threads(_STORES_A_NODE)
        try:
            yield
        finally:
            shared.set_background_threads(1)

    def _sync(self) -> None:
        raise NotImplementedError

    def _report(self, on_done: Callable[[Exception | None], None], error: Exception | None) -> None:
        failure = None
        if error is not None:
            failure = self._failure(error)
            failure.__cause__ = error
        on_done(failure)

    def _failure(self, error: Exception) -> StorageError:
        return StorageError(f"{self._path}: {error}")


class StateStore(RocksStore):
    """A replica's state. The Raft log is its write-ahead log, so it keeps none of its own."""

    def __init__(self, path: Path, cache: rocksdict.Cache, *, create: bool) -> None:
        table = rocksdict.BlockBasedOptions()
        table.set_block_cache(cache)
        table.set_block_size(8 * KIB)
        table.set_bloom_filter(10, False)
        # Indexes and filters grow with the data, so they must compete for the bounded cache.
        table.set_cache_index_and_filter_blocks(True)
        table.set_pin_l0_filter_and_index_blocks_in_cache(True)
        # They are cached in small parts. A file's whole index and filter can take a megabyte, which
        # is more than a shard of the cache holds, and each lookup would then read them again.
        table.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
        table.set_partition_filters(True)
        options = rocksdict.Options(raw_mode=True)
        options.set_block_based_table_factory(table)
        options.set_compression_type(rocksdict.DBCompressionType.lz4())
        options.set_write_buffer_size(STATE_MEMTABLE_BYTES)
        options.set_max_write_buffer_number(3)
        options.set_target_file_size_base(8 * MIB)
        options.set_max_bytes_for_level_base(32 * MIB)
        # A write that RocksDB stalls would stall the event loop, heartbeats and all.
        options.set_level_zero_slowdown_writes_trigger(60)
        options.set_level_zero_stop_writes_trigger(100)
        # Most submissions look up an id that is not there.
        options.set_memtable_prefix_bloom_ratio(0.02)
        options.set_memtable_whole_key_filtering(True)
        super().__init__(path, options, create=create, wal=False)
        self.compacts_eagerly = False

    def compact(self, *, eagerly: bool) -> None:
        """A deletion frees no room until it is compacted, which usually takes more writes."""
        self.compacts_eagerly = eagerly
        try:
            self._db.set_options(_EAGER_COMPACTION if eagerly else _USUAL_COMPACTION)
        except Exception as error:
            raise self._failure(error) from error

    def copy_to(self, path: Path) -> None:
        try:
            rocksdict.Checkpoint(self._db).create_checkpoint(_spelled(path))
        except Exception as error:
            raise self._failure(error) from error

    def _sync(self) -> None:
        self._db.flush(True)


class LogStore(RocksStore):
    """All of a node's Raft logs, so that one fsync serves every group.

    RocksDB takes a truncated or damaged write-ahead log for one that a crash cut short, and opens
    without a word. A replica that forgets what it acknowledged breaks Raft, so each sync's
    sequence number is noted in a file beside it. The note needs no sync of its own: an old one
    only proves less.
    """

    _NOTE = struct.Struct(">QQ")  # The number is stored twice, to detect damage to the note.

    def __init__(self, path: Path, *, create: bool) -> None:
        options = rocksdict.Options(raw_mode=True)
        options.set_write_buffer_size(LOG_MEMTABLE_BYTES)
        options.set_compression_type(rocksdict.DBCompressionType.lz4())
        super().__init__(path, options, create=create, wal=True)
        self._note = os.open(path / "SYNCED", os.O_RDWR | os.O_CREAT, 0o644)
        note = os.pread(self._note, self._NOTE.size, 0).ljust(self._NOTE.size, b"\0")
        synced, again = self._NOTE.unpack(note)
        if synced == again and synced > self._db.latest_sequence_number():
            self.close()
            raise StorageError(f"{path} has lost writes that were synced")

    def close(self) -> None:
        try:
            super().close()
        finally:
            os.close(self._note)

    def _sync(self) -> None:
        written = self._db.latest_sequence_number()
        self._db.flush_wal(True)
        os.pwrite(self._note, self._NOTE.pack(written, written), 0)
