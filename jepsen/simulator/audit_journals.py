"""The part of the audit that checks durable functions' journals, mailboxes and waits."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from raftsched.core.durable.journal import place_of
from raftsched.core.durable.records import (
    FIRST_CHILD_PLACE,
    Durable,
    Entry,
    EntryKind,
    EntryStatus,
    Started,
    decode_entry,
    decode_mailbox,
    decode_started,
)
from raftsched.core.tasks.records import FINISHED, State, TaskRecord
from raftsched.core.workflows.records import WorkKind, decode_pending_work
from raftsched.storage import keys

Rows = Mapping[bytes, bytes]

_ENTRY, _NAME, _SIGNAL = b"e", b"x", b"s"
_KINDS = b"excfms"


def rows_of_journals(items: Rows, records: Mapping[bytes, TaskRecord]) -> dict[bytes, Rows]:
    """For each task that has a journal or a mailbox, their rows."""
    found: dict[bytes, dict[bytes, bytes]] = {k: {} for k, each in records.items() if each.durable}
    for key, value in items.items():
        if key.startswith(keys.BESIDE_TASKS):
            owner, rest = _split(key)
            if owner in found and rest[0] in _KINDS:
                found[owner][key] = value
    return dict(found)


def audit_journals(
    items: Rows,
    journals: Mapping[bytes, Rows],
    records: Mapping[bytes, TaskRecord],
    pending_work: list[bytes],
) -> Iterator[str]:
    jobs = {
        job.key for job in map(decode_pending_work, pending_work) if job.kind is WorkKind.JOURNAL
    }
    asks: defaultdict[bytes, set[int]] = defaultdict(set)
    for owner, place in (_split(key) for key in items if key.startswith(keys.ASKS)):
        if int.from_bytes(place) >= FIRST_CHILD_PLACE:
            asks[owner].add(int.from_bytes(place))
    if orphans := asks.keys() - journals.keys():
        yield f"these have no journal, and their children are still asked about: {sorted(orphans)}"
    for key, rows in journals.items():
        for fault in _audit_task(key, records[key], rows, asks[key], has_job=key in jobs):
            yield f"the journal of {keys.id_of(key)} {fault}"


def _audit_task(
    key: bytes, record: TaskRecord, rows: Rows, asks: set[int], *, has_job: bool
) -> Iterator[str]:
    def of_kind(kind: bytes) -> dict[bytes, bytes]:
        return {row: value for row, value in rows.items() if _split(row)[1].startswith(kind)}

    durable = record.durable
    assert durable is not None
    sized = [(decode_entry(value), len(value)) for value in of_kind(_ENTRY).values()]
    stored = {entry.position: entry for entry, _ in sized}
    live = {position: each for position, each in stored.items() if durable.has_position(position)}
    counted = [size for entry, size in sized if entry.position >= durable.first]
    if (durable.entries, durable.entry_bytes) != (len(counted), sum(counted)):
        yield f"counts {durable.entries} entries of {durable.entry_bytes} bytes, and has {counted}"
    names = of_kind(_NAME)
    if durable.stored_bytes != sum(len(value) for row, value in rows.items() if row not in names):
        yield "is wrong about its size"
    if any(not any(a <= each < b for a, b in durable.dropped) for each in stored.keys() - live):
        yield "has forgotten entries that nothing will delete"
    named = {p: keys.journal_name(key, e.kind, e.name, e.count) for p, e in stored.items()}
    if any(names.get(named[position]) != position.to_bytes(8) for position in live) or any(
        named.get(int.from_bytes(position)) != row for row, position in names.items()
    ):
        yield "has names that do not lead to their entries"
    signals = decode_mailbox(rows[keys.mailbox(key)]) if keys.mailbox(key) in rows else []
    payloads = {row: len(value) for row, value in of_kind(_SIGNAL).items()}
    listed = {keys.signal(key, each.number): each.size for each in signals}
    if durable.signals != len(signals) or payloads != listed:
        yield "is wrong about its signals"
    started = decode_started(rows[keys.started(key)]) if keys.started(key) in rows else Started()
    if (durable.dropped or started.to_cancel or started.to_retry) and not has_job:
        yield "has work left, and no job"
    yield from _audit_children(durable, started, live)
    far = {p for p, each in stored.items() if _is_asked_about(key, each)}
    if asks != set(map(place_of, far)):
        yield f"asks about the places {sorted(asks)}, and has children elsewhere at {sorted(far)}"
    if durable.waits and (record.state is State.RUNNING or record.state in FINISHED):
        yield f"has waits, and its task is {record.state.name}"
    if durable.wake_us and (durable.wake_us != record.due_us or record.state is State.WAITING):
        yield "has a wait that no timer will end"
    for wait in durable.waits:
        entry = live.get(wait.position)
        if (
            entry is None
            or entry.status is not EntryStatus.PENDING
            or entry.wake_us != wait.wake_us
        ):
            yield f"waits for {wait}, which is {entry}"
        elif entry.joined is not None and not started.unfinished & entry.joined:
            yield "waits for children that have all ended"
        elif wait.kind is EntryKind.RECEIVE and any(
            each.name == wait.name and not 0 < wait.wake_us < each.arrived_us for each in signals
        ):
            yield f"waits for the signal {wait.name!r}, which is in its mailbox"


def _audit_children(durable: Durable, started: Started, live: Mapping[int, Entry]) -> Iterator[str]:
    def with_status(*statuses: EntryStatus) -> set[int]:
        return {p for p, each in live.items() if each.child and each.status in statuses}

    running = with_status(EntryStatus.PENDING, EntryStatus.STARTED, EntryStatus.CANCELLED)
    failed, retried = with_status(EntryStatus.FAILED), set(started.to_retry)
    if (
        set(started.unfinished) != running | retried
        or set(started.failed) != failed - retried
        or set(started.made) != running | failed | with_status(EntryStatus.SUCCEEDED)
        or durable.unfinished_children != len(started.unfinished)
    ):
        yield f"is wrong about its children: {started}"


def _is_asked_about(key: bytes, entry: Entry) -> bool:
    is_far = entry.child is not None and entry.child.id.partition("~")[0] != keys.root_of(key)
    return is_far and entry.status is EntryStatus.STARTED


def _split(row_key: bytes) -> tuple[bytes, bytes]:
    """The key of the task that a row lies beside, and the rest of the row's key."""
    tenant, task_id, rest = row_key[1:].split(b"\0", 2)
    return b"%b%b\0%b" % (keys.TASKS, tenant, task_id), rest
