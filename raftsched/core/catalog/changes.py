"""The queries that keep each node's cache of the catalog up to date.

A cache normally reads a journal of recent changes. If it is too far behind, it reads all the
records instead. Any replica may answer, since whatever it has applied is committed.
"""

from msgspec import Struct, msgpack

from raftsched.core.catalog.records import CatalogQuery, Edit, Reader, Version
from raftsched.limits import KIB
from raftsched.storage import keys

JOURNAL_VERSIONS = 1000
PAGE_BYTES = 256 * KIB


def new_epoch(now_us: int) -> dict[bytes, bytes | None]:
    """Make every cache reload. Needed when the catalog may have lost changes that caches saw."""
    return {keys.CATALOG_EPOCH: msgpack.encode(now_us)}


def close_version(edit: Edit) -> None:
    """If a command changed any records, advance the catalog's version and journal the change."""
    if any(key.startswith((keys.CACHED_RECORDS, keys.OTHER_RECORDS)) for key in edit.changes):
        number = edit.next_number
        cached = [key for key in edit.changes if key.startswith(keys.CACHED_RECORDS)]
        edit.put_key(keys.CATALOG_CHANGES, msgpack.encode(number))
        edit.put_key(keys.journal(number), msgpack.encode(cached))
        if number > JOURNAL_VERSIONS:
            edit.put_key(keys.journal(number - JOURNAL_VERSIONS), None)


class Delta(Struct, array_like=True):
    """The records that changed up to `through`, as they are at `version`, which may be later."""

    version: Version
    through: Version
    records: dict[bytes, bytes | None]


class ReadChanges(CatalogQuery[Delta | None], tag="changes"):
    """Answers None if the journal does not reach back to that version."""

    since: Version

    def answer(self, reader: Reader) -> Delta | None:
        epoch, latest = version = reader.version
        if self.since[0] != epoch or not latest - JOURNAL_VERSIONS <= self.since[1] <= latest:
            return None
        delta, size = Delta(version, self.since, {}), 0
        for number in range(self.since[1] + 1, latest + 1):
            changed = reader.get_key(keys.journal(number))
            assert changed is not None, "the journal has a gap"
            for key in msgpack.decode(changed):
                delta.records[key] = stored = reader.get_key(key)
                size += len(key) + len(stored or b"")
            delta.through = epoch, number
            if size >= PAGE_BYTES:
                break
        return delta


class RecordPage(Struct, array_like=True):
    version: Version
    records: dict[bytes, bytes]
    is_last: bool


class ReadRecords(CatalogQuery[RecordPage], tag="records"):
    after: bytes = b""

    def answer(self, reader: Reader) -> RecordPage:
        page, size = RecordPage(reader.version, {}, is_last=True), 0
        start, end = max(keys.CACHED_RECORDS, self.after + b"\0"), keys.end_of(keys.CACHED_RECORDS)
        for key, stored in reader.scan_keys(min(start, end), end):
            page.records[key] = stored
            if (size := size + len(key) + len(stored)) >= PAGE_BYTES:
                page.is_last = False
                break
        return page


class GetVersion(CatalogQuery[Version], tag="version"):
    def answer(self, reader: Reader) -> Version:
        return reader.version
