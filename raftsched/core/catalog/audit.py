"""The audit log: the latest administrative changes, numbered in the order of their entry."""

from itertools import islice

from msgspec import Struct

from raftsched import limits
from raftsched.core.catalog.records import CatalogCommand, CatalogQuery, Edit, Kind, Name, Reader


class AuditEntry(Struct, frozen=True, omit_defaults=True):
    time_us: int
    actor: str
    host: str
    call: str
    tenant: str
    request: str
    outcome_unknown: bool = False


_ENTRIES = Kind("audit", AuditEntry, cached=False)
_LAST_NUMBER = Kind("audit-end", int, cached=False)
_END = ("last",)


class Audit(CatalogCommand[None], tag="audit.add"):
    entries: list[AuditEntry]

    def apply(self, edit: Edit) -> None:
        for entry in self.entries:
            number = (edit.get(_LAST_NUMBER, _END) or 0) + 1
            edit.put(_LAST_NUMBER, _END, number)
            edit.put(_ENTRIES, _name(number), entry)
            edit.delete(_ENTRIES, _name(number - limits.MAX_AUDIT_ENTRIES))


class ListAudit(CatalogQuery[list[tuple[int, AuditEntry]]], tag="audit.list"):
    after: int
    last: int  # If not zero, no more than this many from the end.
    limit: int

    def answer(self, reader: Reader) -> list[tuple[int, AuditEntry]]:
        end = reader.get(_LAST_NUMBER, _END) or 0
        after = max(self.after, end - min(self.last or end, limits.MAX_AUDIT_ENTRIES))
        entries = islice(reader.scan(_ENTRIES, (), _name(after)), self.limit)
        return [(int(number), entry) for (number,), entry in entries]


def _name(number: int) -> Name:
    return (f"{number:016}",)
