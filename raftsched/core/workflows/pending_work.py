"""Runs the jobs that follow from a change to a linked task, within each log entry's budget.

A job is one slice-by-slice piece of work on a task, such as creating its children or notifying its
dependents. `_JOBS` has the function for each kind, which returns whether the job is done. Jobs that
do not fit in an entry are stored, and the leader continues them with `Advance`.
"""

from collections.abc import Callable

from msgspec import msgpack

from raftsched.core.durable import children as started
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
    work = txn.work
    _propagate_endings(txn)
    while work.jobs and work.budget > 0:
        job = work.jobs.popleft()
        record = txn.changed[job.key] = relatives.stored(txn, job.key)
        work.budget -= 1
        is_done = _JOBS[job.kind](txn, job, record)
        _propagate_endings(txn)
        if not is_done:
            work.jobs.append(job)
            continue
        for key, each in list(relatives.ancestry(txn, job.key, record)):
            relatives.links_of(each).pending_jobs -= 1
            txn.changed[key] = each
            _check_when_idle(txn, key, each)
            _propagate_endings(txn)


@applies(Advance)
def advance(txn: Transaction, command: Advance) -> None:
    work = txn.work
    work.budget = ENTRY_BUDGET  # The commands before it must not starve the backlog.
    txn.segments.load(command.pending_jobs)
    for segment in command.pending_jobs:
        members = txn.segments.members(segment)
        while members and work.budget > 0:
            work.jobs.appendleft(decode_pending_work(members.pop(0)))
            follow(txn)
    txn.segments.raise_floors(command.pending_jobs)


def store_remaining(txn: Transaction) -> None:
    """Store the jobs that are left at the end of an entry, behind those stored earlier."""
    while txn.work.jobs:
        encoded = msgpack.encode(txn.work.jobs.popleft())
        txn.expect_bytes(len(encoded))
        txn.segments.add(keys.PENDING_WORK, txn.now_us // 1000, b"", encoded, len(encoded))


def _propagate_endings(txn: Transaction) -> None:
    """Count every changed task in its parent first, and only then decide what follows."""
    work = txn.work
    while work.moved:
        touched: dict[bytes, None] = {}
        while work.moved:
            moved, work.moved = work.moved, []
            for key in moved:
                touched |= dict.fromkeys(_note_ending(txn, key))
        for key in touched:
            if (record := txn.fetch(key)) is not None:
                _check_when_idle(txn, key, record)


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
        relatives.add_job(txn, WorkKind.NOTIFY, key, record)
    if ending is Ending.CANCELLED and links.family is not None:
        relatives.add_job(txn, WorkKind.CANCEL, key, record)
    if not links.depth:
        return [key]
    parent_key = keys.parent(key)
    parent = txn.changed[parent_key] = relatives.stored(txn, parent_key)
    relatives.family_of(parent).endings.move(earlier, ending)
    parent.version += 1
    if parent.state in FINISHED and parent.state is not State.CANCELLED:
        lifecycle.take_out(txn, parent_key, parent, decode_spec(parent.spec))
        lifecycle.restart(txn, parent_key, parent)
        control.reopen(txn, parent_key, parent)
    step = (key, record) if links.depth == 1 else (parent_key, parent)
    return [parent_key, *_note_unfinished_below(txn, *step)]


def _note_unfinished_below(txn: Transaction, key: bytes, step: TaskRecord) -> list[bytes]:
    """Tell a run whether a cancelled step's shards go on, as those that compensate do.

    Until they end, the run is not swept and keeps its place in a schedule or an ordered queue.
    Returns the run's key if that has changed.
    """
    links = relatives.links_of(step)
    if links.family is None or not links.depth or txn.format_version < 2:
        return []
    below = int(links.ending is Ending.CANCELLED and links.family.endings.unfinished > 0)
    if below == step.unfinished_below:
        return []
    run_key = keys.parent(key)
    run = txn.changed[run_key] = relatives.stored(txn, run_key)
    run.unfinished_below += below - step.unfinished_below
    step.unfinished_below = below
    return [run_key]


def _check_when_idle(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    """Take a task's next step, once neither it nor its descendants have jobs left.

    Waiting for that ensures that no update is still on its way to any of them.
    """
    links = relatives.links_of(record)
    if links.pending_jobs:
        return
    stopping.finish_winding_down(txn, key, record)
    if links.deletion is Deletion.DISMANTLING:
        _erase(txn, key, record)
    elif links.deletion is Deletion.DOOMED:
        links.deletion = Deletion.DISMANTLING
        relatives.add_job(txn, WorkKind.DISMANTLE, key, record)
    elif links.family is not None and (held := links.family.held) and not record.stopping_below:
        step_keys, links.family.held = held[:_HELD_STEP], held[_HELD_STEP:]
        for step_key in step_keys:
            step = txn.changed[step_key] = relatives.stored(txn, step_key)
            relatives.join_of(step).is_held = False
            joins.evaluate(txn, step_key, step, is_run_idle=True)
        relatives.add_job(txn, WorkKind.WAIT, key, record)
    elif closing.is_ready(record):
        relatives.add_job(txn, WorkKind.COLLECT, key, record)


def _dismantle(txn: Transaction, job: PendingWork, record: TaskRecord) -> bool:
    """Delete the next slice of a task's links and children. Returns whether all are gone."""
    key, links = job.key, relatives.links_of(record)
    awaited = links.join.endings.size if links.join else 0
    children = links.family.made if links.family else 0
    for position in txn.work.positions(job, links.dependents + awaited + children):
        if position < links.dependents:
            dependencies.forget_dependent(txn, key, position)
        elif position < links.dependents + awaited:
            dependencies.forget_dependency(txn, key, position - links.dependents)
        else:
            child_key = relatives.child_key(txn, key, record, position - links.dependents - awaited)
            child = relatives.stored(txn, child_key)
            theirs = relatives.links_of(child)
            if child.durable is not None:
                lifecycle.drop_journal(txn, child_key, child)
            if theirs.dependents or theirs.join or theirs.family or theirs.pending_jobs:
                theirs.deletion = Deletion.DISMANTLING
                relatives.add_job(txn, WorkKind.DISMANTLE, child_key, child)
            else:
                _erase(txn, child_key, child)
    return job.cursor == links.dependents + awaited + children


def _erase(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    spec = decode_spec(record.spec)
    if spec.mode is not None:
        txn.put(keys.plan(key), None)
        txn.work.graphs.pop(key, None)
    lifecycle.take_out(txn, key, record, spec)
    lifecycle.erase(txn, key, spec)


_JOBS: dict[WorkKind, Callable[[Transaction, PendingWork, TaskRecord], bool]] = {
    WorkKind.MAKE: parents.make_children,
    WorkKind.LINK: dependencies.link_step,
    WorkKind.NOTIFY: dependencies.notify,
    WorkKind.FIND_FAILED: joins.find_failed_dependency,
    WorkKind.GATHER: joins.gather,
    WorkKind.COLLECT: closing.collect,
    **dict.fromkeys(
        [WorkKind.CANCEL, WorkKind.FORCE_CANCEL, WorkKind.PAUSE, WorkKind.RESUME, WorkKind.RETRY],
        control.spread,
    ),
    WorkKind.DISMANTLE: _dismantle,
    WorkKind.JOURNAL: started.continue_work,
    WorkKind.WAIT: lambda txn, job, record: True,
}
