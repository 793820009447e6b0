"""The audit log: the latest administrative calls, numbered in the order they were recorded.

A call is stored as *pending* before its change is made, and is settled once its outcome is known.
If its node dies in between, it is listed with an unknown outcome, and later logged that way.
"""

from itertools import islice

from msgspec import Struct

from raftsched import limits
from raftsched.core.catalog.records import (
    CatalogCommand,
    CatalogQuery,
    Edit,
    Reader,
    RecordKind,
    RecordName,
)


class AuditEntry(Struct, frozen=True, omit_defaults=True):
    time_us: int
    actor: str
    host: str
    call: str
    tenant: str
    request: str
    outcome_unknown: bool = False


_ENTRIES = RecordKind("audit", AuditEntry, cached=False)
_LAST_NUMBER = RecordKind("audit-end", int, cached=False)
_END = ("last",)
_PENDING = RecordKind("audit-pending", AuditEntry, cached=False)  # named by time, so oldest first
_PENDING_US = 10 * limits.MINUTE_US
# Each announcement also moves up to this many stale pending calls to the log, so that they cannot
# pile up.
_ENTERED_PER_WRITE = 8


class AppendAudit(CatalogCommand[None], tag="audit.add"):
    entries: list[AuditEntry]

    def apply(self, edit: Edit) -> None:
        for entry in self.entries:
            _enter(edit, entry)


class AnnounceCall(CatalogCommand[None], tag="audit.announce"):
    """Store a call as pending, before its change is made."""

    name: str  # from `pending_call_name`
    entry: AuditEntry

    @property
    def since_format(self) -> int:
        return 2

    def apply(self, edit: Edit) -> None:
        for name, entry in list(islice(edit.scan(_PENDING), _ENTERED_PER_WRITE)):
            if entry.time_us < edit.now_us - _PENDING_US:
                edit.delete(_PENDING, name)
                _enter(edit, entry)
        edit.put(_PENDING, (self.name,), self.entry)


class SettleCalls(CatalogCommand[None], tag="audit.settle"):
    """Replace pending calls with their final entries."""

    outcomes: dict[str, AuditEntry | None]  # by name. None for a call that changed nothing.

    @property
    def since_format(self) -> int:
        return 2

    def apply(self, edit: Edit) -> None:
        for name, entry in self.outcomes.items():
            edit.delete(_PENDING, (name,))
            if entry is not None:
                _enter(edit, entry)


class ListAudit(CatalogQuery[list[tuple[int, AuditEntry]]], tag="audit.list"):
    after: int
    last: int  # If not zero, no more than this many from the end.
    limit: int

    def answer(self, reader: Reader) -> list[tuple[int, AuditEntry]]:
        end = reader.get(_LAST_NUMBER, _END) or 0
        after = max(self.after, end - min(self.last or end, limits.MAX_AUDIT_ENTRIES))
        entries = islice(reader.scan(_ENTRIES, (), _name(after)), self.limit)
        return [(int(number), entry) for (number,), entry in entries]


class ListPendingCalls(CatalogQuery[list[AuditEntry]], tag="audit.pending"):
    limit: int

    @property
    def since_format(self) -> int:
        return 2

    def answer(self, reader: Reader) -> list[AuditEntry]:
        return [entry for _, entry in islice(reader.scan(_PENDING), self.limit)]


def pending_call_name(entry: AuditEntry, unique: str) -> str:
    return f"{entry.time_us:020}-{unique}"


def _enter(edit: Edit, entry: AuditEntry) -> None:
    number = (edit.get(_LAST_NUMBER, _END) or 0) + 1
    edit.put(_LAST_NUMBER, _END, number)
    edit.put(_ENTRIES, _name(number), entry)
    edit.delete(_ENTRIES, _name(number - limits.MAX_AUDIT_ENTRIES))


def _name(number: int) -> RecordName:
    return (f"{number:016}",)
