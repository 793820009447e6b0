"""This node's in-memory copy of the catalog's settings, which is read without any call.

Copies differ for a moment after each change, so no state machine may read one.
"""

import asyncio
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct, msgpack

from raftsched.concurrency import Wakeup
from raftsched.core.catalog.records import (
    NO_VERSION,
    Record,
    RecordKind,
    RecordName,
    Version,
    kind_and_name,
    version_in,
)
from raftsched.errors import Unavailable

Listener = Callable[
    [list[tuple[str, RecordName]]], None
]  # Gets each changed record's kind and name.

_CHECKSUM_BYTES = 4


class _Saved(Struct, array_like=True):
    cluster_id: str
    version: Version
    records: dict[bytes, bytes]


class SettingsCache:
    def __init__(self) -> None:
        self.version = NO_VERSION
        self.changed = Wakeup()
        self._stored: dict[bytes, bytes] = {}
        self._tables: dict[str, tuple[RecordKind[Any], dict[RecordName, Any]]] = {}
        self._listeners: dict[Listener, None] = {}

    @property
    def is_loaded(self) -> bool:
        """Until the cache is loaded, a missing limit or token does not mean that there is none."""
        return self.version != NO_VERSION

    async def loaded(self, deadline: float | None = None) -> None:
        """Raises Unavailable if it is not loaded by the deadline, in loop time."""
        if not self.is_loaded and not await self.reaches((0, 1), deadline):
            raise _not_loaded()

    async def reaches(self, version: Version, deadline: float | None) -> bool:
        loop = asyncio.get_running_loop()
        while self.version < version and (deadline is None or loop.time() < deadline):
            await self.changed.wait(None if deadline is None else deadline - loop.time() + 0.001)
        return self.version >= version

    def of(self, kind: RecordKind[Record]) -> Mapping[RecordName, Record]:
        """The records of one kind, by name.

        The mapping is updated in place, so callers may keep it.
        """
        if kind.name not in self._tables:
            if not self.is_loaded:
                raise _not_loaded()
            prefix = kind.key()
            own = (item for item in self._stored.items() if item[0].startswith(prefix))
            table = {kind_and_name(key)[1]: kind.decode(stored) for key, stored in sorted(own)}
            self._tables[kind.name] = kind, table
        return self._tables[kind.name][1]

    def version_of(self, kind: RecordKind[Record], name: RecordName) -> int:
        return version_in(self._stored.get(kind.key(name)))

    def listen(self, listener: Listener) -> Callable[[], None]:
        """Calls `listener` after the first load and each change. Returns a way to stop that."""
        self._listeners[listener] = None
        return lambda: self._listeners.pop(listener, None)

    def update(self, version: Version, records: Mapping[bytes, bytes | None], whole: bool) -> bool:
        """Move to a later version. Returns whether that is worth saving."""
        if whole:
            records = {**dict.fromkeys(self._stored), **records}
        changed = []
        for key, stored in records.items():
            if stored != self._stored.get(key):
                changed.append(self._set(key, stored))
        is_news = bool(changed) or self.version[0] != version[0]
        self.version = version
        for listener in list(self._listeners) if is_news else ():
            listener(changed)
        self.changed.notify()
        return is_news

    def encode(self, cluster_id: str) -> bytes:
        content = msgpack.encode(_Saved(cluster_id, self.version, self._stored))
        return _checksum(content) + content

    def restore(self, encoded: bytes, cluster_id: str) -> bool:
        """Returns False for a copy that is damaged, or is another cluster's."""
        checksum, content = encoded[:_CHECKSUM_BYTES], encoded[_CHECKSUM_BYTES:]
        if not content or checksum != _checksum(content):
            return False
        saved = msgpack.decode(content, type=_Saved)
        if saved.cluster_id == cluster_id:
            self.update(saved.version, saved.records, whole=True)
        return self.is_loaded

    def _set(self, key: bytes, stored: bytes | None) -> tuple[str, RecordName]:
        kind_name, name = kind_and_name(key)
        kind, table = self._tables.get(kind_name) or (None, {})
        if stored is None:
            del self._stored[key]
            table.pop(name, None)
        else:
            self._stored[key] = stored
            if kind is not None:
                table[name] = kind.decode(stored)
        return kind_name, name


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def _not_loaded() -> Unavailable:
    return Unavailable(
        "this node has yet to load the cluster's settings from the catalog", "SETTINGS_NOT_LOADED"
    )
