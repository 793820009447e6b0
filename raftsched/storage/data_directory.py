"""A node's data directory.

identity.json   who the node is, and the format of everything here
settings        its copy of the catalog's settings, for when the catalog cannot be reached
audit           audit entries that it could not yet commit to the catalog
lock            held while a node runs
log/            the Raft logs of all its replicas
state/N/        its replica of group N
transfers/      checkpoints on their way in or out, and what is being deleted; emptied at start

Payloads are stored in clear, so only the node's own account may read any of it.
"""

import asyncio
import fcntl
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from raftsched.errors import FailedPrecondition
from raftsched.storage.checkpoints import REPLACED_SUFFIX, IncomingFiles, OutgoingFiles, find_damage
from raftsched.storage.files import fsync, make_private, rename_durably, storage_errors
from raftsched.storage.interface import Checkpoint, IncomingCheckpoint, StorageError, Store
from raftsched.storage.rocks import LogStore, StateStore, new_block_cache

_OWN_NAMES = "identity.json", "settings", "audit", "lock", "log", "state", "transfers"


class DataDirectory:
    """The real `Disk`. It locks the directory until it is closed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._identity = path / "identity.json"
        self._settings = path / "settings"
        self._audit = path / "audit"
        self._transfers = path / "transfers"
        self._transfer_numbers = itertools.count()
        self._deleter = ThreadPoolExecutor(1, thread_name_prefix="delete")
        self._cache = new_block_cache()
        self._states: dict[Path, StateStore] = {}
        with storage_errors():
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            (path / "state").mkdir(exist_ok=True)
            fsync(path.resolve().parent)
            self._lock = (path / "lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise FailedPrecondition(
                f"the data directory {path} is locked: another node is using it", "LOCKED"
            ) from None
        with storage_errors():
            make_private(path)
            # The directory itself may be a volume that belongs to another account.
            for own in (path / name for name in _OWN_NAMES):
                for each in (own, *own.rglob("*")):
                    make_private(each)

    def close(self) -> None:
        self._deleter.shutdown()
        self._lock.close()

    def read_identity(self) -> bytes | None:
        with storage_errors():
            if self._identity.exists():
                return self._identity.read_bytes()
            # A new node clears these folders, so it refuses to start if they hold any files.
            if any(any(self._path.glob(f"{name}/*")) for name in ("log", "state", "transfers")):
                raise FailedPrecondition(
                    f"{self._path} holds data but no identity.json; restore that file, or give the"
                    " node an empty directory to have it join as a new member"
                )
        return None

    def write_identity(self, content: bytes) -> None:
        _replace(self._identity, content)

    def read_settings(self) -> bytes | None:
        with storage_errors():
            return self._settings.read_bytes() if self._settings.exists() else None

    async def write_settings(self, content: bytes) -> None:
        await asyncio.to_thread(_replace, self._settings, content)

    def read_audit(self) -> bytes | None:
        with storage_errors():
            return self._audit.read_bytes() if self._audit.exists() else None

    async def write_audit(self, content: bytes) -> None:
        await asyncio.to_thread(_replace, self._audit, content)

    def open_log(self, *, create: bool) -> LogStore:
        path = self._path / "log"
        with storage_errors():
            # Leftovers are cleared only now, after the node has checked that it knows the
            # directory's format.
            self._clear_leftovers()
            if create:
                shutil.rmtree(path, ignore_errors=True)
            store = LogStore(path, create=create)
            fsync(self._path)
        return store

    def open_state(self, group: int, *, create: bool) -> Store:
        path = self._state_path(group)
        if create:
            self.remove_state(group)
        store = self._open_state(path, create=create)
        with storage_errors():
            fsync(path.parent)
        return store

    def space(self) -> tuple[int, int]:
        with storage_errors():
            usage = shutil.disk_usage(self._path)
        return usage.free, usage.total

    def reclaim_space(self, *, eagerly: bool) -> None:
        for store in self._states.values():
            # Setting the options is also what has RocksDB look for files to compact.
            if eagerly or store.compacts_eagerly:
                with suppress(StorageError):
                    # The store is closed, or its replica reports the error.
                    store.compact(eagerly=eagerly)

    async def find_damage(self, group: int) -> str | None:
        return await find_damage(self._state_path(group), paced=True)

    def remove_state(self, group: int) -> None:
        self._states.pop(self._state_path(group), None)
        self._delete(self._state_path(group))

    def checkpoint(self, group: int) -> Checkpoint:
        path = self._new_transfer_path()
        self._states[self._state_path(group)].copy_to(path)
        return OutgoingFiles(path, self._delete)

    def receive_checkpoint(self, group: int) -> IncomingCheckpoint:
        path = self._new_transfer_path()
        return IncomingFiles(path, self._state_path(group), self._open_state, self._delete)

    def _open_state(self, path: Path, *, create: bool = False) -> StateStore:
        store = StateStore(path, self._cache, create=create)
        if path.parent != self._transfers:
            self._states[path] = store
        return store

    def _delete(self, path: Path) -> None:
        """Moves the directory aside and deletes it on a thread, since that can take seconds."""
        try:
            doomed = path.rename(self._new_transfer_path())
        except OSError:  # It is gone already, or the disk is too full even for this.
            shutil.rmtree(path, ignore_errors=True)
        else:
            self._deleter.submit(shutil.rmtree, doomed, ignore_errors=True)

    def _state_path(self, group: int) -> Path:
        return self._path / "state" / str(group)

    def _new_transfer_path(self) -> Path:
        return self._transfers / str(next(self._transfer_numbers))

    def _clear_leftovers(self) -> None:
        shutil.rmtree(self._transfers, ignore_errors=True)
        self._transfers.mkdir(exist_ok=True)
        for replaced in (self._path / "state").glob(f"*{REPLACED_SUFFIX}"):
            if replaced.with_suffix("").exists():
                shutil.rmtree(replaced)
            else:
                rename_durably(replaced, replaced.with_suffix(""))


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_suffix(".draft")
    with storage_errors():
        draft.write_bytes(content)
        rename_durably(draft, path)
