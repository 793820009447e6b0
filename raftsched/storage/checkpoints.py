"""Sends and receives a RocksDB checkpoint as a series of checksummed chunks."""

import asyncio
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from raftsched.errors import Unavailable
from raftsched.limits import MIB
from raftsched.storage.files import fsync, is_shortage, rename_durably, storage_errors
from raftsched.storage.interface import Chunk, StorageError, Store
from raftsched.storage.verify import read_through

CHUNK_BYTES = MIB
REPLACED_SUFFIX = ".replaced"

Delete = Callable[[Path], None]

_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


async def find_damage(path: Path, *, paced: bool = False) -> str | None:
    """What is damaged in the store at `path`. Raises Unavailable if that could not be checked."""
    try:
        complaint = await read_through(path, paced=paced)
    except OSError as error:
        raise Unavailable(str(error)) from error
    if complaint is not None and is_shortage(StorageError(complaint)):
        raise Unavailable(complaint)
    return complaint


class OutgoingFiles:
    """A checkpoint on disk that is being read out, chunk by chunk, for another replica."""

    def __init__(self, path: Path, delete: Delete) -> None:
        self._path = path
        self._delete = delete
        with storage_errors():
            # The files are listed now, because the damage check adds one that must not be sent.
            self._files = sorted(path.iterdir())
            self.total_bytes = sum(file.stat().st_size for file in self._files)
        self._chunks = self._read()

    async def next_chunk(self) -> Chunk | None:
        with storage_errors():
            return await asyncio.to_thread(lambda: next(self._chunks, None))

    async def find_damage(self) -> str | None:
        return await find_damage(self._path)

    def discard(self) -> None:
        self._delete(self._path)

    def _read(self) -> Iterator[Chunk]:
        for path in self._files:
            with path.open("rb") as file:
                for _ in range(0, max(path.stat().st_size, 1), CHUNK_BYTES):
                    data = file.read(CHUNK_BYTES)
                    yield Chunk(path.name, data, zlib.crc32(data))


class IncomingFiles:
    """A checkpoint that is being assembled in `path`, to replace the state store at `target`."""

    def __init__(
        self, path: Path, target: Path, open_store: Callable[..., Store], delete: Delete
    ) -> None:
        self._delete = delete
        self._path = path
        self._target = target
        self._open_store = open_store
        with storage_errors():
            path.mkdir()

    async def add(self, chunk: Chunk) -> None:
        if not _PLAIN_NAME.fullmatch(chunk.file) or zlib.crc32(chunk.data) != chunk.checksum:
            raise StorageError(f"a chunk of checkpoint file {chunk.file!r} is damaged")
        with storage_errors():
            await asyncio.to_thread(self._append, chunk)

    def open_empty(self) -> Store:
        return self._open_store(self._path, create=True)

    async def verify(self, key: bytes) -> bytes | None:
        # A chunk's checksum detects only damage in transit. The sender's file may already have been
        # damaged, so the whole store is read too.
        if damage := await find_damage(self._path):
            raise StorageError(f"the checkpoint is damaged: {damage}")
        store = self._open_store(self._path)
        try:
            return store.get(key)
        finally:
            store.close()

    def install(self) -> Store:
        # After a crash between the renames, the data directory puts the old state back.
        replaced = self._target.with_suffix(REPLACED_SUFFIX)
        with storage_errors():
            if self._target.exists():
                rename_durably(self._target, replaced)
            rename_durably(self._path, self._target)
        self._delete(replaced)
        return self._open_store(self._target)

    def discard(self) -> None:
        self._delete(self._path)

    def _append(self, chunk: Chunk) -> None:
        path = self._path / chunk.file
        with path.open("ab") as file:
            file.write(chunk.data)
        # Each chunk is synced, so that the Raft log's fsyncs never queue behind a gigabyte.
        fsync(path)
