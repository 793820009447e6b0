"""Stores one group's Raft entries, term and vote in the store that all of a node's logs share.

group b          the ballot
group e index    an entry: its term, then its command
group w          the last watermarks heard from the group's other replicas
"""

import struct
from collections.abc import Iterable

from msgspec import msgpack

from raftsched.storage import keys
from raftsched.storage.interface import Changes, StorageError, Store

StoredEntry = tuple[int, int, bytes]  # index, term, command
StoredBallot = tuple[int, int | None]  # term, vote

_NUMBER = struct.Struct(">Q")


class RaftLog:
    def __init__(self, store: Store, group: int) -> None:
        self._store = store
        self._prefix = group.to_bytes(4)
        self._ballot = self._prefix + b"b"
        self._entries = self._prefix + b"e"
        self.peer_watermarks_key = self._prefix + b"w"

    def read_ballot(self) -> StoredBallot:
        stored = self._store.get(self._ballot)
        return (0, None) if stored is None else msgpack.decode(stored, type=StoredBallot)

    def read_entries(self) -> list[StoredEntry]:
        entries = [
            (int.from_bytes(key[len(self._entries) :]), int.from_bytes(value[:8]), value[8:])
            for key, value in self._store.scan(self._entries, keys.end_of(self._entries))
        ]
        if entries and entries[-1][0] - entries[0][0] != len(entries) - 1:
            raise StorageError("the Raft log has a gap")
        return entries

    def changes(
        self, deleted: Iterable[range], entries: Iterable[StoredEntry], ballot: StoredBallot | None
    ) -> Changes:
        changes: dict[bytes, bytes | None] = {
            self._entries + _NUMBER.pack(index): None for span in deleted for index in span
        }
        for index, term, command in entries:
            changes[self._entries + _NUMBER.pack(index)] = _NUMBER.pack(term) + command
        if ballot is not None:
            changes[self._ballot] = msgpack.encode(ballot)
        return changes

    def erasure(self) -> Changes:
        """The changes that delete everything that is stored for this group."""
        return {key: None for key, _ in self._store.scan(self._prefix, keys.end_of(self._prefix))}
