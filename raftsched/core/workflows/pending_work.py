"""Runs the jobs that follow from a change to a linked task, within each log entry's budget.

A job is one slice-by-slice piece of work on a task, such as creating its children or notifying its
dependents. `_JOBS` has the function for each kind, which returns whether the job is done. Jobs that
do not fit in an entry are stored, and the leader continues them with `Advance`.
"""

from collections.abc import Callable

from msgspec import msgpack

from raftsched.core.machine.requests import applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import lifecycle, stopping
from raftsched.core.tasks.records import FINISHED, State, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows import closing, control, dependencies, joins, parents, relatives
from raftsched.core.workflows.commands import Advance
from raftsched.core.workflows.links import Deletion, Ending
from raftsched.core.workflows.records import PendingWork, WorkKind, decode_pending_work
from raftsched.core.workflows.work_budget import ENTRY_BUDGET
from raftsched.storage import keys

_HELD_STEP = 50


def follow(txn: Transaction) -> None:
    """Propagate the last command's changes to linked tasks, and run jobs while the budget lasts."""
    agenda = txn.agenda
    _spread_news(txn)
    while agenda.chores and agenda.budget > 0:
        chore = agenda.chores.popleft()
        record = txn.changed[chore.key] = relatives.stored(txn, chore.key)
        agenda.budget -= 1
        is_done = _JOBS[chore.job](txn, chore, record)
        _spread_news(txn)
        if not is_done:
            agenda.chores.append(chore)
            continue
        for key, each in list(relatives.line(txn, chore.key, record)):
            relatives.links_of(each).chores -= 1
            txn.changed[key] = each
            _look_at(txn, key, each)
            _spread_news(txn)


@applies(Advance)
def advance(txn: Transaction, command: Advance) -> None:
    agenda = txn.agenda
    agenda.budget = ENTRY_BUDGET  # The commands before it must not starve the backlog.
    txn.segments.load(command.chores)
    for segment in command.chores:
        members = txn.segments.members(segment)
        while members and agenda.budget > 0:
            agenda.chores.appendleft(decode_pending_work(members.pop(0)))
            follow(txn)
    txn.segments.raise_floors(command.chores)


def put_off(txn: Transaction) -> None:
    """Store the jobs that are left at the end of an entry, behind those stored earlier."""
    while txn.agenda.chores:
        encoded = msgpack.encode(txn.agenda.chores.popleft())
        txn.expect_bytes(len(encoded))
        txn.segments.add(keys.CHORES, txn.now_us // 1000, b"", encoded, len(encoded))


def _spread_news(txn: Transaction) -> None:
    """Count every changed task in its parent first, and only then decide what follows."""
    agenda = txn.agenda
    while agenda.moved:
        touched: dict[bytes, None] = {}
        while agenda.moved:
            moved, agenda.moved = agenda.moved, []
            for key in moved:
                touched |= dict.fromkeys(_note_ending(txn, key))
        for key in touched:
            if (record := txn.fetch(key)) is not None:
                _look_at(txn, key, record)


def _note_ending(txn: Transaction, key: bytes) -> list[bytes]:
    """Record a task's new ending, update its parent and queue jobs. Returns the keys to check."""
    record = relatives.stored(txn, key)
    links, ending = relatives.links_of(record), relatives.ending_of(record)
    if ending is links.ending:
        return [key]
    earlier, links.ending = links.ending, ending
    links.version = max(links.version + 1, txn.now_us)
    txn.changed[key] = record
    if links.dependents:
        relatives.assign(txn, WorkKind.NOTIFY, key, record)
    if ending is Ending.CANCELLED and links.family is not None:
        relatives.assign(txn, WorkKind.CANCEL, key, record)
    if not links.depth:
        return [key]
    parent_key = keys.parent(key)
    parent = txn.changed[parent_key] = relatives.stored(txn, parent_key)
    relatives.family_of(parent).tally.move(earlier, ending)
    parent.version += 1
    if parent.state in FINISHED and parent.state is not State.CANCELLED:
        lifecycle.take_out(txn, parent_key, parent, decode_spec(parent.spec))
        lifecycle.renew(txn, parent_key, parent)
        control.reopen(txn, parent_key, parent)
    return [parent_key]


def _look_at(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    """Take a task's next step, once neither it nor its descendants have jobs left.

    Waiting for that ensures that no update is still on its way to any of them.
    """
    links = relatives.links_of(record)
    if links.chores:
        return
    stopping.finish_winding_down(txn, key, record)
    if links.fate is Deletion.DISMANTLING:
        _erase(txn, key, record)
    elif links.fate is Deletion.DOOMED:
        links.fate = Deletion.DISMANTLING
        relatives.assign(txn, WorkKind.DISMANTLE, key, record)
    elif links.family is not None and (held := links.family.held) and not record.stopping_below:
        step_keys, links.family.held = held[:_HELD_STEP], held[_HELD_STEP:]
        for step_key in step_keys:
            step = txn.changed[step_key] = relatives.stored(txn, step_key)
            relatives.join_of(step).is_held = False
            joins.judge(txn, step_key, step, is_calm=True)
        relatives.assign(txn, WorkKind.WAIT, key, record)
    elif closing.is_ready(record):
        relatives.assign(txn, WorkKind.COLLECT, key, record)


def _dismantle(txn: Transaction, chore: PendingWork, record: TaskRecord) -> bool:
    """Delete the next slice of a task's links and children. Returns whether all are gone."""
    key, links = chore.key, relatives.links_of(record)
    needs = links.join.tally.size if links.join else 0
    children = links.family.made if links.family else 0
    for place in txn.agenda.places(chore, links.dependents + needs + children):
        if place < links.dependents:
            dependencies.forget_dependent(txn, key, place)
        elif place < links.dependents + needs:
            dependencies.forget_need(txn, key, place - links.dependents)
        else:
            child_key = relatives.child_key(txn, key, record, place - links.dependents - needs)
            child = relatives.stored(txn, child_key)
            theirs = relatives.links_of(child)
            if theirs.dependents or theirs.join or theirs.family:
                theirs.fate = Deletion.DISMANTLING
                relatives.assign(txn, WorkKind.DISMANTLE, child_key, child)
            else:
                _erase(txn, child_key, child)
    return chore.cursor == links.dependents + needs + children


def _erase(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    spec = decode_spec(record.spec)
    if spec.mode is not None:
        txn.put(keys.plan(key), None)
        txn.agenda.graphs.pop(key, None)
    lifecycle.take_out(txn, key, record, spec)
    lifecycle.erase(txn, key, spec)


_JOBS: dict[WorkKind, Callable[[Transaction, PendingWork, TaskRecord], bool]] = {
    WorkKind.MAKE: parents.make_children,
    WorkKind.LINK: dependencies.link_step,
    WorkKind.NOTIFY: dependencies.notify,
    WorkKind.BLAME: joins.blame,
    WorkKind.GATHER: joins.gather,
    WorkKind.COLLECT: closing.collect,
    **dict.fromkeys(
        [WorkKind.CANCEL, WorkKind.PAUSE, WorkKind.RESUME, WorkKind.RETRY], control.spread
    ),
    WorkKind.DISMANTLE: _dismantle,
    WorkKind.WAIT: lambda txn, chore, record: True,
}
