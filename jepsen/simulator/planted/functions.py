"""Planted bugs in durable functions."""

from typing import Any

from jepsen.simulator.planted.bug import Patch, bug
from raftsched.core.durable import children, mailbox, signals, waits, writes
from raftsched.core.durable.journal import Journal
from raftsched.core.durable.records import Entry, EntryKind, EntryStatus
from raftsched.core.splits.division import Division
from raftsched.core.tasks.records import State
from raftsched.core.workflows.records import ChildAction
from raftsched.node.leader.leasing.messages import Delivery


@bug("ran again after it was recorded", "functions")
def lease_hides_the_journal(patch: Patch) -> None:
    """A lease says that the journal is empty, so recorded steps run again."""
    all_of = Delivery.all_of

    def miscounted(*arguments: Any) -> list[Delivery]:
        deliveries = all_of(*arguments)
        for delivery in deliveries:
            delivery.journal_entries = 0
        return deliveries

    patch(Delivery, "all_of", miscounted)


@bug("no run of it gave", "functions")
def fresh_start_keeps_the_journal(patch: Patch) -> None:
    """A function that starts afresh gets the results of its last run."""
    patch(Journal, "clear", lambda self: None)


@bug("stale_records_nothing", "functions")
def journal_not_fenced(patch: Patch) -> None:
    """A journal write's fencing token is not checked."""
    patch(writes, "_may_write", lambda record, write: record.state is State.RUNNING)


@bug("sleeps_last", "functions")
def sleep_ends_early(patch: Patch) -> None:
    """A wait that has less than 100 ms left is taken to be over."""
    settle = waits.settle
    patch(waits, "settle", lambda journal, entry, now_us: settle(journal, entry, now_us + 100_000))


@bug("signals_once", "functions")
def repeated_signal_is_delivered(patch: Patch) -> None:
    """A signal that is sent again with its `signal_id` is delivered again."""
    memory_keys = signals.memory_keys
    patch(signals, "memory_keys", lambda command: (memory_keys(command)[0], None))


@bug("has lost", "functions")
def fresh_start_empties_the_mailbox(patch: Patch) -> None:
    """A function that starts afresh loses its waiting signals."""
    clear = Journal.clear

    def clear_both(self: Journal) -> None:
        clear(self)
        mailbox.clear(self)

    patch(Journal, "clear", clear_both)


@bug("signals_in_order", "functions")
def newest_signal_first(patch: Patch) -> None:
    """A receive takes the newest signal."""
    read, store, take = mailbox._read, mailbox._store, mailbox.take

    def take_newest(journal: Journal, name: str, by_us: int) -> bytes | None:
        store(journal, read(journal)[::-1])
        payload = take(journal, name, by_us)
        store(journal, read(journal)[::-1])
        return payload

    patch(mailbox, "take", take_newest)


@bug("functions_finish", "functions")
def suspension_misses_a_wake_up(patch: Patch) -> None:
    """A suspension misses a signal that came since the worker's last write."""
    suspend, take = waits.suspend, mailbox.take
    is_suspending = False

    def suspend_blindly(journal: Journal, entries: list[Entry]) -> None:
        nonlocal is_suspending
        is_suspending = True
        suspend(journal, entries)
        is_suspending = False

    patch(waits, "suspend", suspend_blindly)
    patch(mailbox, "take", lambda *call: None if is_suspending else take(*call))


@bug("children_once", "functions")
def interrupted_start_begins_anew(patch: Patch) -> None:
    """An attempt that finishes another's interrupted start makes a second child."""
    write = writes._write

    def write_with_a_new_origin(journal: Journal, request: Any, queues: Any) -> Any:
        stored = journal.find(EntryKind.CHILD, request.name, request.count)
        if stored and stored.status is EntryStatus.PENDING and stored.token != request.token:
            assert stored.child is not None
            origin = f"{request.token:0{len(stored.child.origin)}x}"
            stored.child.id = stored.child.id.removesuffix(stored.child.origin) + origin
            stored.child.origin = origin
            journal.update(stored)
        return write(journal, request, queues)

    patch(writes, "_write", write_with_a_new_origin)


@bug("a wrong end of its child", "functions")
def join_does_not_wait(patch: Patch) -> None:
    """A join does not wait for its children."""

    def end_at_once(journal: Journal, join: Entry) -> bool:
        journal.decide(join, EntryStatus.SUCCEEDED)
        return True

    patch(waits, "_settle_join", end_at_once)


@bug("functions_finish", "functions")
def cancel_stays_in_its_partition(patch: Patch) -> None:
    """A cancel does not reach a child with another root."""
    send = children._send

    def send_only_nearby(journal: Journal, entry: Entry, action: ChildAction) -> None:
        if entry.child and children._is_beside_parent(journal, entry.child):
            send(journal, entry, action)

    patch(children, "_send", send_only_nearby)


@bug("the journal of", "functions", "splits")
def split_drops_journals(patch: Patch) -> None:
    """A split leaves the entries of journals behind."""
    copy = Division._copy

    def copy_the_rest(self: Division, key: bytes, value: bytes | None, *, is_new: bool) -> None:
        if b"\0e" not in key or b"\0function" not in key:
            copy(self, key, value, is_new=is_new)

    patch(Division, "_copy", copy_the_rest)
