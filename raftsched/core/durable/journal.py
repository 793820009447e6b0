"""Reads, writes and forgets the rows of one task's journal.

An entry is stored under its position, so a replay is one scan. A second row leads from its kind,
name and count to that position, so a write is one lookup.
"""

from msgspec import msgpack

from raftsched import limits
from raftsched.core.durable.records import (
    FIRST_CHILD_PLACE,
    Durable,
    Entry,
    EntryKind,
    EntryStatus,
    Started,
    decode_entry,
    decode_shown_failures,
    decode_started,
)
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.records import TaskRecord
from raftsched.core.workflows import relatives
from raftsched.core.workflows.links import Links
from raftsched.core.workflows.records import WorkKind
from raftsched.storage import keys

_encode = msgpack.Encoder().encode
_NONE_STARTED = _encode(Started())


def place_of(position: int) -> int:
    """The number by which a child's partition knows the entry, as if it were a dependency."""
    return FIRST_CHILD_PLACE + position % FIRST_CHILD_PLACE


class Journal:
    """A task's journal within one transaction. Opening it gives the record its `Durable`."""

    __slots__ = ("durable", "key", "record", "txn")

    def __init__(self, txn: Transaction, key: bytes, record: TaskRecord) -> None:
        if record.durable is None:
            record.durable = Durable()
            txn.changed[key] = record
        self.txn, self.key, self.record, self.durable = txn, key, record, record.durable

    def at(self, position: int) -> Entry | None:
        return self.stored_at(position) if self.durable.has_position(position) else None

    def stored_at(self, position: int) -> Entry | None:
        """Like `at`, but it also finds an entry that is forgotten and not yet deleted."""
        stored = self.txn.get(keys.journal_entry(self.key, position))
        return None if stored is None else decode_entry(stored)

    def at_place(self, place: int) -> Entry | None:
        return self.at(self.durable.end - (self.durable.end - place) % FIRST_CHILD_PLACE)

    def find(self, kind: EntryKind, name: str, count: int) -> Entry | None:
        if not self.durable.entries:
            return None
        position = self.txn.get(keys.journal_name(self.key, kind, name, count))
        return None if position is None else self.at(int.from_bytes(position))

    def add(self, entry: Entry) -> None:
        durable = self.durable
        assert entry.position == durable.end
        durable.end += 1
        durable.entries += 1
        # The row of a forgotten entry with this name may still be there. Names are not counted in
        # `stored_bytes`, so it need not be read.
        name_key = keys.journal_name(self.key, entry.kind, entry.name, entry.count)
        self.txn.put(name_key, entry.position.to_bytes(8))
        self.txn.put_large(keys.journal_entry(self.key, entry.position), encoded := _encode(entry))
        durable.entry_bytes += len(encoded)
        self._grow(len(encoded))
        self._note_failure(entry)

    def update(self, entry: Entry) -> None:
        row_key = keys.journal_entry(self.key, entry.position)
        self.durable.entry_bytes += self.put(row_key, _encode(entry))
        self._note_failure(entry)

    def decide(self, entry: Entry, status: EntryStatus, now_us: int = 0) -> None:
        """Give an entry its final status. The caller stores it."""
        entry.status, entry.ended_us = status, now_us or self.txn.now_us
        if status is EntryStatus.CANCELLED:
            self.durable.cancelled_at = min(
                self.durable.cancelled_at or entry.position, entry.position
            )
        if entry.result:
            self.txn.counters.usage[keys.tenant_of(self.key)].bytes += len(entry.result)

    def delete(self, position: int) -> None:
        if (entry := self.stored_at(position)) is None:
            return
        growth = self.put(keys.journal_entry(self.key, position), None)
        self.txn.work.spend_bytes(-growth)
        if position >= self.durable.first:
            self.durable.entries -= 1
            self.durable.entry_bytes += growth
        name_key = keys.journal_name(self.key, entry.kind, entry.name, entry.count)
        if self.txn.get(name_key) == position.to_bytes(8):  # A later entry may have the name.
            self.txn.put(name_key, None)
        if entry.child is not None:
            self.stop_asking(position)

    def stop_asking(self, position: int) -> None:
        """Stop asking another partition about the child of this entry."""
        if self.txn.get(ask_key := keys.ask(self.key, place_of(position))) is not None:
            self.txn.put(ask_key, None)

    def started(self) -> Started:
        return decode_started(self.txn.get(keys.started(self.key)) or _NONE_STARTED)

    def set_started(self, started: Started) -> None:
        started.is_forced = started.is_forced and bool(started.to_cancel)
        self.durable.unfinished_children = len(started.unfinished)
        encoded = _encode(started)
        self.put(keys.started(self.key), None if encoded == _NONE_STARTED else encoded)

    def shown_failures(self) -> dict[int, int]:
        stored = self.txn.get(keys.shown_failures(self.key))
        return {} if stored is None else decode_shown_failures(stored)

    def set_shown_failures(self, shown: dict[int, int]) -> None:
        self.put(keys.shown_failures(self.key), _encode(shown) if shown else None)

    def put(self, row_key: bytes, value: bytes | None) -> int:
        """Set or delete one of the task's rows. Returns by how many bytes it has grown."""
        old = self.txn.get(row_key)
        if value == old:
            return 0
        self.txn.expect_bytes(len(value or b""))
        self.txn.put(row_key, value)
        self._grow(growth := len(value or b"") - len(old or b""))
        return growth

    def discard(self, row_key: bytes, size: int) -> None:
        """Delete a row of a known size without reading it."""
        self.txn.put(row_key, None)
        self._grow(-size)

    def forget_from(self, position: int) -> None:
        """Forget the entries from this position on, at once however many they are."""
        durable = self.durable
        if position < durable.end:
            durable.dropped.append((position, durable.end))
        if position == durable.first:
            durable.first, durable.entries, durable.entry_bytes = durable.end, 0, 0
            durable.has_begun = False
        if durable.cancelled_at >= position:
            durable.cancelled_at = 0
        durable.last_failures = {
            each: is_final for each, is_final in durable.last_failures.items() if each < position
        }
        started = self.started()
        started.made, started.failed = started.made.below(position), started.failed.below(position)
        started.unfinished = started.unfinished.below(position)
        started.to_retry = started.to_retry.below(position)
        self.set_started(started)
        shown = self.shown_failures()
        self.set_shown_failures({child: join for child, join in shown.items() if join < position})
        self.txn.changed[self.key] = self.record
        # The entries of children that are still to be cancelled have to stay until then.
        if started.to_cancel or not self.delete_forgotten():
            self.add_job()

    def clear(self) -> None:
        """Forget every entry, and that the task was suspended or cancelled."""
        self.durable.waits, self.durable.is_cancelling = (), False
        self.forget_from(self.durable.first)

    def delete_forgotten(self) -> bool:
        """Delete forgotten entries while the log entry's budget lasts. Returns whether all are."""
        dropped, work = self.durable.dropped, self.txn.work
        while dropped and work.budget > 0:
            start, end = dropped.pop()
            self.delete(start)
            work.budget -= 1
            if start + 1 < end:
                dropped.append((start + 1, end))
        return not dropped

    def add_job(self) -> None:
        """Have `children.continue_work` run until the task has no such work left."""
        if self.record.links is None:  # Only linked tasks have jobs.
            self.record.links = Links()
            self.txn.work.moved.append(self.key)
        relatives.add_job(self.txn, WorkKind.JOURNAL, self.key, self.record)

    def go_on_from(self, known: list[int] | None, *, is_cancel: bool) -> None:
        """Note that the function made a new call after these failures, or after all with None.

        The worker names them, because clocks cannot tell whether a refund followed a failure.
        """
        if not (failures := self.durable.last_failures):
            return
        # Several branches may each be told of the cancel, which is not yet compensating for it.
        told_at = self.durable.cancelled_at if is_cancel else 0
        for position in list(failures) if known is None else known:
            if failures.get(position) and not 0 < told_at <= position:
                del failures[position]

    def _note_failure(self, entry: Entry) -> None:
        failures = self.durable.last_failures
        failures.pop(entry.position, None)
        if entry.is_failure:
            failures[entry.position] = entry.status is not EntryStatus.PENDING
            # This keeps a task's record small, however many of its steps fail together.
            if len(failures) > limits.MAX_LAST_FAILURES:
                del failures[next(iter(failures))]

    def _grow(self, size: int) -> None:
        self.durable.stored_bytes += size
        self.txn.counters.holdings[keys.tenant_of(self.key)].stored_bytes += size
        self.txn.changed[self.key] = self.record
