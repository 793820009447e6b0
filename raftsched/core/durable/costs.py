"""What the writes of durable functions count against a tenant's quotas; see `quota_costs.py`."""

from raftsched.core.durable import children
from raftsched.core.durable.commands import (
    JournalWrite,
    MakeChildren,
    ReservedChild,
    SendSignal,
    StartChild,
)
from raftsched.core.durable.records import EntryKind
from raftsched.core.durable.signals import memory_keys
from raftsched.core.limits.quota_costs import QuotaCost, of_submit
from raftsched.core.machine.write_back import WriteBack
from raftsched.ids import root_of
from raftsched.storage import keys


def of_write(store: WriteBack, tenant: str, write: JournalWrite) -> QuotaCost | None:
    """Only the start of a child can be refused. A step has had its effect, and must be recorded."""
    start = write.action
    if not isinstance(start, StartChild) or root_of(start.task.id) != root_of(write.id):
        return None
    record = store.records([key := keys.task(tenant, write.id)])[key]
    if record is None or write.is_cancelled:
        return None
    stored = store.get(keys.journal_name(key, EntryKind.CHILD, write.name, write.count))
    if stored and record.durable and record.durable.has_position(int.from_bytes(stored)):
        return None
    return of_submit(store, start.as_submit(tenant, write.id, "", ()))[0]


def of_child(store: WriteBack, command: MakeChildren, child: ReservedChild) -> QuotaCost | None:
    return of_submit(store, children.submit_of(command, child))[0]


def of_signal(store: WriteBack, command: SendSignal) -> QuotaCost | None:
    is_repeat = any(key and store.get(key) for key in memory_keys(command))
    return None if is_repeat else QuotaCost(stored_bytes=len(command.payload))
