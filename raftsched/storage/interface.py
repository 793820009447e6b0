"""The interfaces through which a node uses its disk, whether it is real or simulated."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from msgspec import Struct

from raftsched.errors import RaftschedError

# The newest format that this release knows, of data directories, log entries and frames between
# nodes. See node/cluster/formats.py before raising it.
FORMAT_VERSION = 2
KNOWN_FORMATS = range(1, FORMAT_VERSION + 1)

Changes = Mapping[bytes, bytes | None]  # None deletes the key


class StorageError(RaftschedError):
    """A read, write or sync failed, or a file is damaged. The store must not be used again."""

    default_reason = "STORAGE_FAILED"


class Chunk(Struct, array_like=True):
    """The next piece of one of a checkpoint's files."""

    file: str
    data: bytes
    checksum: int


class Store(Protocol):
    """An ordered map of bytes."""

    def get(self, key: bytes) -> bytes | None: ...

    def get_many(self, keys: list[bytes]) -> list[bytes | None]: ...

    def scan(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Keys from `start` up to but not including `end`. Do not keep it across a write."""

    def scan_back(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        """What `scan` gives, from the last key to the first."""

    def freeze(self) -> Iterator[tuple[bytes, bytes]]:
        """Everything as it is now, whatever is written later. Closing the store ends it early."""

    def write(self, changes: Changes) -> None:
        """Atomic, and seen by reads at once, but durable only after `sync`."""

    async def sync(self) -> None:
        """Make every earlier write durable, without blocking the event loop."""

    def close(self) -> None: ...


class SharedLog(Store, Protocol):
    """The store that holds all of a node's Raft logs."""

    def begin_sync(self, on_done: Callable[[Exception | None], None]) -> None:
        """Like `sync`, but cheaper. `on_done` is called on the event loop, with any failure."""


class Checkpoint(Protocol):
    """A frozen copy of a state store."""

    total_bytes: int

    async def next_chunk(self) -> Chunk | None: ...

    async def find_damage(self) -> str | None:
        """Read all of it, and say what is damaged. Raises Unavailable if it could not be read."""

    def discard(self) -> None: ...


class IncomingCheckpoint(Protocol):
    """A checkpoint that is arriving, to replace a state store."""

    async def add(self, chunk: Chunk) -> None: ...

    def open_empty(self) -> Store:
        """Fill it here instead of from chunks. Sync and close that store before installing it."""

    async def verify(self, key: bytes) -> bytes | None:
        """Make it durable, check all its content, and read one key from it."""

    def install(self) -> Store:
        """Atomically become the state store. An earlier one must be closed."""

    def discard(self) -> None: ...


class Disk(Protocol):
    """One node's data. Opening a store that is missing is an error; creating one empties it."""

    def read_identity(self) -> bytes | None: ...

    def write_identity(self, content: bytes) -> None:
        """Atomic and durable."""

    def read_settings(self) -> bytes | None: ...

    async def write_settings(self, content: bytes) -> None:
        """Atomic and durable. Calls must not overlap."""

    def read_audit(self) -> bytes | None: ...

    async def write_audit(self, content: bytes) -> None:
        """Atomic and durable. Calls must not overlap."""

    def open_log(self, *, create: bool) -> SharedLog: ...

    def open_state(self, group: int, *, create: bool) -> Store: ...

    def space(self) -> tuple[int, int]:
        """The free bytes and the total bytes of the disk."""

    def reclaim_space(self, *, eagerly: bool) -> None:
        """Sets whether deleted data should free its space soon, at the cost of more writing."""

    async def find_damage(self, group: int) -> str | None:
        """Read all the files of an open state store, slowly, and say what is damaged.

        Raises Unavailable if they could not be read for a reason other than damage.
        """

    def remove_state(self, group: int) -> None: ...

    def checkpoint(self, group: int) -> Checkpoint:
        """Freeze the open state store as it is now. It is quick after a `sync`."""

    def receive_checkpoint(self, group: int) -> IncomingCheckpoint: ...
