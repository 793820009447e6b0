"""Tells dependents when their dependencies end or restart.

Tasks whose ids share a root are always in one partition, so they are updated directly. Updates for
all others go through the outbox, even within this partition, so that the result does not depend on
which partition owns which slots.
"""

from msgspec import json, msgpack

from raftsched import ids
from raftsched.core.backup import lost_history
from raftsched.core.machine.requests import applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.records import TaskRecord
from raftsched.core.tasks.spec import ModeKind, decode_spec
from raftsched.core.workflows import joins, relatives
from raftsched.core.workflows.commands import Deliver, Delivered
from raftsched.core.workflows.links import Deletion, Ending, Links
from raftsched.core.workflows.records import (
    Dependency,
    DependencyUpdate,
    Dependent,
    Message,
    PendingWork,
    RepeatedUpdate,
    WatchDependency,
    decode_dependency,
    decode_dependent,
)
from raftsched.storage import keys


def link(txn: Transaction, dependent: Dependent, dependency_key: bytes) -> None:
    """Record one dependency of a task, and subscribe the task to that dependency's updates."""
    _store_need(txn, dependent, Dependency(keys.id_of(dependency_key)))
    ask = WatchDependency(dependency_key, dependent)
    if _is_near(dependent.key, dependency_key):
        _register(txn, ask)
    else:
        _post(txn, dependency_key, ask)


def link_step(txn: Transaction, chore: PendingWork, step: TaskRecord) -> bool:
    run_key = keys.parent(chore.key)
    names = relatives.graph_of(txn, run_key).step(relatives.links_of(step).place).depends_on
    for place in txn.agenda.places(chore, len(names)):
        link(txn, Dependent(chore.key, place), keys.child(run_key, names[place]))
    return chore.cursor == len(names)


def notify(txn: Transaction, chore: PendingWork, record: TaskRecord) -> bool:
    """Send a task's current ending to its dependents. Returns whether all have been sent it."""
    count = relatives.links_of(record).dependents
    for number in txn.agenda.places(chore, count):
        dependent = decode_dependent(txn.get(keys.dependent(chore.key, number)) or b"")
        _tell(txn, chore.key, _notice(txn, chore.key, record, dependent))
    return chore.cursor == count


@applies(Deliver)
def deliver(txn: Transaction, command: Deliver) -> None:
    for message in command.messages:
        if isinstance(message, WatchDependency):
            _register(txn, message)
        else:
            _hear(txn, message)


@applies(Delivered)
def delivered(txn: Transaction, command: Delivered) -> None:
    txn.segments.load(command.outbox)
    for segment in command.outbox:
        txn.segments.members(segment).clear()
    txn.segments.raise_floors(command.outbox)


def forget_dependent(txn: Transaction, key: bytes, number: int) -> None:
    dependent = decode_dependent(txn.get(keys.dependent(key, number)) or b"")
    txn.put(keys.dependent(key, number), None)
    if not _is_near(key, dependent.key):
        txn.put(keys.registration(key, dependent.key, dependent.place), None)


def forget_need(txn: Transaction, key: bytes, place: int) -> None:
    txn.put(keys.need(key, place), None)
    if txn.get(keys.ask(key, place)) is not None:
        txn.put(keys.ask(key, place), None)


def _register(txn: Transaction, ask: WatchDependency) -> None:
    """Subscribe a dependent to a task, and send it an update if it is behind."""
    key, dependent = ask.key, ask.dependent
    if (record := txn.fetch(key)) is None:
        _tell(
            txn,
            key,
            DependencyUpdate(dependent, Dependency(keys.id_of(key), ask.version + 1, Ending.GONE)),
        )
        return
    if (links := record.links) is None:
        ending = relatives.ending_of(record)
        links = record.links = Links(ending=ending, version=txn.now_us if ending else 0)
    if links.version < ask.version:  # This partition has been restored to an earlier moment.
        links.version = ask.version + 1
    txn.changed[key] = record
    if not relatives.is_doomed(txn, key, record):
        _add_dependent(txn, key, links, dependent)
    if links.version > ask.version:
        _tell(txn, key, _notice(txn, key, record, dependent))


def _add_dependent(txn: Transaction, key: bytes, links: Links, dependent: Dependent) -> None:
    if not _is_near(key, dependent.key):  # Only messages from an outbox can arrive twice.
        registration = keys.registration(key, dependent.key, dependent.place)
        if txn.get(registration) is not None:
            return
        txn.put(registration, b"")
    txn.put(keys.dependent(key, links.dependents), msgpack.encode(dependent))
    links.dependents += 1


def _notice(
    txn: Transaction, key: bytes, record: TaskRecord, dependent: Dependent
) -> DependencyUpdate:
    kind = RepeatedUpdate if lost_history.may_have_started(txn, key, record) else DependencyUpdate
    return kind(dependent, _need_of(txn, key, record))


def _need_of(txn: Transaction, key: bytes, record: TaskRecord) -> Dependency:
    links = relatives.links_of(record)
    need = Dependency(keys.id_of(key), links.version, links.ending)
    if links.ending is Ending.SUCCEEDED:
        need.result = None if links.is_result_lost else record.result
        if txn.format_version >= 2:
            need.result_type = _result_type(record)
    return need


def _result_type(record: TaskRecord) -> bytes:
    """Names the handler that made the result, so that a dependent's worker can give it its type."""
    spec = decode_spec(record.spec)
    if spec.is_run:
        return b""
    is_list = spec.mode is not None and spec.mode.kind in (ModeKind.SHARDED, ModeKind.BROADCAST)
    return json.encode([spec.type] if is_list else spec.type)


def _tell(txn: Transaction, dependency_key: bytes, notice: DependencyUpdate) -> None:
    txn.agenda.spend_bytes(len(notice.need.result or b""))
    if _is_near(dependency_key, notice.dependent.key):
        _hear(txn, notice)
    else:
        _post(txn, notice.dependent.key, notice)


def _hear(txn: Transaction, notice: DependencyUpdate) -> None:
    """Apply an update to a dependent, unless it has already seen that version or a later one."""
    key, place, new = notice.dependent.key, notice.dependent.place, notice.need
    if (stored := txn.get(keys.need(key, place))) is None:
        return
    old, record = decode_dependency(stored), relatives.stored(txn, key)
    # The id may belong to a later task by now, with other dependencies.
    if (
        old.id == new.id
        and old.version < new.version
        and relatives.links_of(record).fate is Deletion.KEPT
    ):
        _store_need(txn, notice.dependent, new)
        if new.ending is Ending.SUCCEEDED and not isinstance(notice, RepeatedUpdate):
            lost_history.note_success(txn, key, record, new.version)
        joins.update(txn, key, record, place, old.ending, new.ending)


def _store_need(txn: Transaction, dependent: Dependent, need: Dependency) -> None:
    """Store a dependency's state.

    An unfinished one with another root also gets a watch row, from which the leader can subscribe
    again.
    """
    key, place = dependent.key, dependent.place
    txn.put_large(keys.need(key, place), need.encode())
    dependency_key = keys.task(keys.tenant_of(key), need.id)
    if not _is_near(key, dependency_key):
        ask = (
            None
            if need.ending
            else msgpack.encode(WatchDependency(dependency_key, dependent, need.version))
        )
        txn.put(keys.ask(key, place), ask)


def _post(txn: Transaction, recipient_key: bytes, message: Message) -> None:
    slot = ids.slot_of(keys.tenant_of(recipient_key), keys.id_of(recipient_key))
    encoded = message.encode() if isinstance(message, DependencyUpdate) else msgpack.encode(message)
    txn.expect_bytes(len(encoded))
    txn.segments.add(keys.outbox(slot), txn.now_us // 1000, b"", encoded, len(encoded))


def _is_near(one_key: bytes, other_key: bytes) -> bool:
    return keys.root_of(one_key) == keys.root_of(other_key)
