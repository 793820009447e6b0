"""Tells dependents when their dependencies end or restart.

Tasks whose ids share a root are always in one partition, so they are updated directly. Updates for
all others go through the outbox, even within this partition, so that the result does not depend on
which partition owns which slots.
"""

from msgspec import json, msgpack, structs

from raftsched import ids
from raftsched.core.backup import lost_history
from raftsched.core.durable import waits
from raftsched.core.durable.journal import Journal
from raftsched.core.durable.records import FIRST_CHILD_PLACE
from raftsched.core.machine.requests import applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.records import TaskRecord
from raftsched.core.tasks.spec import ModeKind, decode_spec
from raftsched.core.workflows import joins, relatives
from raftsched.core.workflows.commands import Delivered
from raftsched.core.workflows.links import Deletion, Ending, Links
from raftsched.core.workflows.records import (
    ChildUpdate,
    Dependency,
    DependencyUpdate,
    Dependent,
    Message,
    PendingWork,
    RepeatedUpdate,
    WatchDependency,
    decode_dependency,
    decode_dependent,
    recipient_of,
)
from raftsched.storage import keys


def link(txn: Transaction, dependent: Dependent, dependency_key: bytes) -> None:
    """Record one dependency of a task, and subscribe the task to that dependency's updates."""
    _store_dependency(txn, dependent, Dependency(keys.id_of(dependency_key)))
    watch = WatchDependency(dependency_key, dependent)
    if _shares_root(dependent.key, dependency_key):
        register(txn, watch)
    else:
        add_to_outbox(txn, watch)


def link_step(txn: Transaction, job: PendingWork, step: TaskRecord) -> bool:
    run_key = keys.parent(job.key)
    names = relatives.graph_of(txn, run_key).step(relatives.links_of(step).position).depends_on
    for position in txn.work.positions(job, len(names)):
        link(txn, Dependent(job.key, position), keys.child(run_key, names[position]))
    return job.cursor == len(names)


def notify(txn: Transaction, job: PendingWork, record: TaskRecord) -> bool:
    """Send a task's current ending to its dependents. Returns whether all have been sent it."""
    count = relatives.links_of(record).dependents
    for number in txn.work.positions(job, count):
        dependent = decode_dependent(txn.get(keys.dependent(job.key, number)) or b"")
        _send_update(txn, job.key, _update_for(txn, job.key, record, dependent))
    return job.cursor == count


@applies(Delivered)
def delivered(txn: Transaction, command: Delivered) -> None:
    txn.segments.load(command.outbox)
    for segment in command.outbox:
        txn.segments.members(segment).clear()
    txn.segments.raise_floors(command.outbox)


def forget_dependent(txn: Transaction, key: bytes, number: int) -> None:
    dependent = decode_dependent(txn.get(keys.dependent(key, number)) or b"")
    txn.put(keys.dependent(key, number), None)
    if not _shares_root(key, dependent.key):
        txn.put(keys.registration(key, dependent.key, dependent.place), None)


def forget_dependency(txn: Transaction, key: bytes, position: int) -> None:
    txn.put(keys.dependency(key, position), None)
    if txn.get(keys.ask(key, position)) is not None:
        txn.put(keys.ask(key, position), None)


def register(txn: Transaction, watch: WatchDependency) -> None:
    """Subscribe a dependent to a task, and send it an update if it is behind."""
    key, dependent = watch.key, watch.dependent
    if (record := txn.fetch(key)) is None:
        _send_update(
            txn,
            key,
            DependencyUpdate(
                dependent, Dependency(keys.id_of(key), watch.version + 1, Ending.GONE)
            ),
        )
        return
    if (links := record.links) is None:
        ending = relatives.ending_of(record)
        links = record.links = Links(ending=ending, version=txn.now_us if ending else 0)
    if links.version < watch.version:  # This partition has been restored to an earlier moment.
        links.version = watch.version + 1
    txn.changed[key] = record
    if not relatives.is_being_deleted(txn, key, record):
        _add_dependent(txn, key, links, dependent)
    if links.version > watch.version:
        _send_update(txn, key, _update_for(txn, key, record, dependent))


def _add_dependent(txn: Transaction, key: bytes, links: Links, dependent: Dependent) -> None:
    if not _shares_root(key, dependent.key):  # Only messages from an outbox can arrive twice.
        registration = keys.registration(key, dependent.key, dependent.place)
        if txn.get(registration) is not None:
            return
        txn.put(registration, b"")
    txn.put(keys.dependent(key, links.dependents), msgpack.encode(dependent))
    links.dependents += 1


def _update_for(
    txn: Transaction, key: bytes, record: TaskRecord, dependent: Dependent
) -> DependencyUpdate:
    if dependent.place >= FIRST_CHILD_PLACE:
        return ChildUpdate(dependent, _state_of(txn, key, record), record.error)
    kind = RepeatedUpdate if lost_history.may_have_started(txn, key, record) else DependencyUpdate
    return kind(dependent, _state_of(txn, key, record))


def _state_of(txn: Transaction, key: bytes, record: TaskRecord) -> Dependency:
    links = relatives.links_of(record)
    dependency = Dependency(keys.id_of(key), links.version, links.ending)
    if links.ending is Ending.SUCCEEDED:
        dependency.result = None if links.is_result_lost else record.result
        if txn.format_version >= 2:
            dependency.result_type = _result_type(record)
    return dependency


def _result_type(record: TaskRecord) -> bytes:
    """Names the handler that made the result, so that a dependent's worker can give it its type."""
    spec = decode_spec(record.spec)
    if spec.is_run:
        return b""
    is_list = spec.mode is not None and spec.mode.kind in (ModeKind.SHARDED, ModeKind.BROADCAST)
    return json.encode([spec.type] if is_list else spec.type)


def _send_update(txn: Transaction, dependency_key: bytes, update: DependencyUpdate) -> None:
    txn.work.spend_bytes(len(update.dependency.result or b""))
    if _shares_root(dependency_key, update.dependent.key):
        apply_update(txn, update)
    else:
        add_to_outbox(txn, update)


def apply_update(txn: Transaction, update: DependencyUpdate) -> None:
    """Apply an update to a dependent, unless it has already seen that version or a later one."""
    key, position, new = update.dependent.key, update.dependent.place, update.dependency
    if position >= FIRST_CHILD_PLACE:
        if (parent := txn.fetch(key)) is not None and parent.durable is not None:
            waits.note_child(Journal(txn, key, parent), update)
        return
    if (stored := txn.get(keys.dependency(key, position))) is None:
        return
    old, record = decode_dependency(stored), relatives.stored(txn, key)
    if new.ending.is_tolerated and not relatives.links_of(record).depth:
        # Only the steps of its own run tolerate a failure.
        ending = Ending.SKIPPED if new.ending is Ending.BYPASSED else Ending.FAILED
        new = structs.replace(new, ending=ending)
    # The id may belong to a later task by now, with other dependencies.
    if (
        old.id == new.id
        and old.version < new.version
        and relatives.links_of(record).deletion is Deletion.KEPT
    ):
        _store_dependency(txn, update.dependent, new)
        if new.ending is Ending.SUCCEEDED and not isinstance(update, RepeatedUpdate):
            lost_history.note_success(txn, key, record, new.version)
        joins.update(txn, key, record, position, old.ending, new.ending)


def _store_dependency(txn: Transaction, dependent: Dependent, dependency: Dependency) -> None:
    """Store a dependency's state.

    An unfinished one with another root also gets a watch row, from which the leader can subscribe
    again.
    """
    key, position = dependent.key, dependent.place
    txn.put_large(keys.dependency(key, position), dependency.encode())
    dependency_key = keys.task(keys.tenant_of(key), dependency.id)
    if not _shares_root(key, dependency_key):
        watch = (
            None
            if dependency.ending
            else msgpack.encode(WatchDependency(dependency_key, dependent, dependency.version))
        )
        txn.put(keys.ask(key, position), watch)


def add_to_outbox(txn: Transaction, message: Message) -> None:
    recipient_key = recipient_of(message)
    slot = ids.slot_of(keys.tenant_of(recipient_key), keys.id_of(recipient_key))
    encoded = message.encode() if isinstance(message, DependencyUpdate) else msgpack.encode(message)
    txn.expect_bytes(len(encoded))
    txn.segments.add(keys.outbox(slot), txn.now_us // 1000, b"", encoded, len(encoded))


def _shares_root(one_key: bytes, other_key: bytes) -> bool:
    return keys.root_of(one_key) == keys.root_of(other_key)
