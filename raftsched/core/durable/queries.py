"""Reads a task's journal and mailbox."""

from itertools import islice

from msgspec import Struct

from raftsched import limits
from raftsched.core.durable.positions import Positions
from raftsched.core.durable.records import (
    Entry,
    EntryKind,
    WaitingSignal,
    decode_entry,
    decode_mailbox,
    decode_started,
)
from raftsched.core.durable.writes import STALE
from raftsched.core.machine.requests import Inspection, Refusal
from raftsched.core.monitoring.queries import MAX_BLOCKERS_LISTED
from raftsched.core.tasks.commands import Queues
from raftsched.core.tasks.records import decode_record
from raftsched.errors import NotFound
from raftsched.storage import keys
from raftsched.storage.interface import Store


class JournalPage(Struct, array_like=True, tag="page"):
    entries: list[Entry]
    next_position: int  # zero on the last page
    signals: list[WaitingSignal] = []


class ReadJournal(Inspection[JournalPage | Refusal], tag="journal.read"):
    """With a token, it answers only while that lease holds, and leaves out the mailbox."""

    tenant: str
    id: str
    token: int
    from_position: int
    limit: int
    queues: Queues = ()

    @property
    def since_format(self) -> int:
        return 2

    def answer(self, store: Store, now_us: int) -> JournalPage | Refusal:
        stored = store.get(key := keys.task(self.tenant, self.id))
        record = None if stored is None else decode_record(stored)
        if record is None or record.is_outside(self.queues):
            return STALE if self.token else Refusal.of(NotFound(f"there is no task {self.id!r}"))
        if self.token and not record.holds(self.token):
            return STALE
        page = JournalPage([], 0)
        if (durable := record.durable) is None:
            return page
        if durable.signals and not (self.token or self.from_position):
            page.signals = decode_mailbox(store.get(keys.mailbox(key)) or b"")
        start = min(max(self.from_position, durable.first), durable.end)
        rows = store.scan(keys.journal_entry(key, start), keys.journal_entry(key, durable.end))
        room = limits.ANSWER_BUDGET_BYTES
        for examined, (_, row) in enumerate(islice(rows, self.limit + 1)):
            entry = decode_entry(row)
            if examined == self.limit or room <= 0:
                page.next_position = entry.position
                break
            if entry.kind is EntryKind.STEP and entry.wake_us <= now_us:
                entry.wake_us = 0
            if not durable.dropped or durable.has_position(entry.position):
                page.entries.append(entry)
                room -= len(row)
        return page


class ReadAwaitedChildren(Inspection[tuple[int, list[str]]], tag="journal.awaited"):
    """Answers with how many children a suspended task waits for, and the ids of the first few."""

    tenant: str
    id: str

    @property
    def since_format(self) -> int:
        return 2

    def answer(self, store: Store, now_us: int) -> tuple[int, list[str]]:
        def entry_at(position: int) -> Entry:
            return decode_entry(store.get(keys.journal_entry(key, position)) or b"")

        stored = store.get(key := keys.task(self.tenant, self.id))
        durable = None if stored is None else decode_record(stored).durable
        if durable is None or not durable.unfinished_children:
            return 0, []
        awaited = Positions()
        for wait in durable.waits:
            if wait.kind is EntryKind.JOIN:
                awaited |= entry_at(wait.position).joined or Positions()
        awaited &= decode_started(store.get(keys.started(key)) or b"").unfinished
        children = (entry_at(each).child for each in islice(awaited, MAX_BLOCKERS_LISTED))
        return len(awaited), [child.id for child in children if child is not None]
