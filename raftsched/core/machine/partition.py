"""A partition's state machine."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import msgpack

from raftsched.core.backup import restore
from raftsched.core.backup.after_loss import (
    ResumeAfterLoss,
    ReviewTasks,
    resume_partition,
    review_tasks,
)
from raftsched.core.backup.restore import Restore
from raftsched.core.limits.keyed import changes as key_changes
from raftsched.core.limits.keyed.commands import KeyCommand, ReviewKeys, SetKeyLimits, SortByKey
from raftsched.core.limits.permits.messages import PutLedger
from raftsched.core.limits.permits.records import put_ledger
from raftsched.core.machine.entry import Applied, decode_batch, mark_among
from raftsched.core.machine.transaction import Serials, Transaction
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.schedules import runs, ticks, writes
from raftsched.core.schedules.commands import ChangeSchedule, PutSchedules, ScheduleCommand, Tick
from raftsched.core.tasks import bulk, commands, defaults, leases, operations, submit, timers
from raftsched.core.workflows import commands as workflows
from raftsched.core.workflows import dependencies, parents, pending_work, registration
from raftsched.storage import keys

_APPLY: dict[type, Callable[[Transaction, Any], object]] = {
    bulk.ChangeMatching: bulk.change_matching,
    commands.Submit: submit.submit,
    commands.ChangeTasks: operations.change,
    commands.Grant: leases.grant,
    commands.Complete: leases.complete,
    commands.Reclaim: leases.reclaim,
    commands.Fire: timers.fire,
    commands.Expire: timers.expire,
    commands.Sweep: timers.sweep,
    defaults.CopyDefaults: defaults.copy_defaults,
    PutSchedules: writes.put,
    ChangeSchedule: writes.change,
    Tick: ticks.tick,
    SetKeyLimits: key_changes.set_limits,
    ReviewKeys: key_changes.review,
    SortByKey: key_changes.sort,
    PutLedger: put_ledger,
    ReviewTasks: review_tasks,
    workflows.PutWorkflows: registration.put,
    workflows.DeleteWorkflow: registration.delete,
    workflows.Deliver: dependencies.deliver,
    workflows.Delivered: dependencies.delivered,
    workflows.Advance: pending_work.advance,
    workflows.Open: parents.open_due,
    workflows.Abandon: parents.abandon,
}
_decode_command = msgpack.Decoder(
    commands.Command
    | defaults.CopyDefaults
    | ScheduleCommand
    | KeyCommand
    | workflows.WorkflowCommand
    | PutLedger
    | bulk.ChangeMatching
    | Restore
    | ResumeAfterLoss
    | ReviewTasks
).decode


def founding_state(now_us: int) -> dict[bytes, bytes | None]:
    # Tokens start at the time, so that they are above those of any cluster before this one.
    return {keys.COUNTERS: msgpack.encode(Serials(token=now_us, stamp_us=now_us))}


def apply(store: WriteBack, data: bytes | memoryview) -> Applied:
    format_version, now_us, encoded = decode_batch(data)
    batch = [_decode_command(command) for command in encoded]
    # A transaction writes the counters, which during a restore are the backup's.
    if any(type(command) in _APPLY for command in batch):
        applied = _transact(Transaction(store, now_us, format_version), batch)
    else:
        applied = Applied({}, [None] * len(batch))
    for place, command in enumerate(batch):
        if isinstance(command, ResumeAfterLoss):
            applied.changes.update(resume_partition(store, now_us, format_version=format_version))
        elif isinstance(command, Restore):
            revive = partial(
                resume_partition, store, now_us, command.taken_us, format_version=format_version
            )
            applied.answers[place] = restore.apply(store, applied.changes, command, revive)
    applied.mark = mark_among(batch)
    return applied


def _transact(txn: Transaction, batch: list[Any]) -> Applied:
    answers = []
    for command in batch:
        carry_out = _APPLY.get(type(command))
        answers.append(carry_out and carry_out(txn, command))
        while txn.moved_runs or txn.agenda.has_work:
            runs.follow(txn)
            pending_work.follow(txn)
    pending_work.put_off(txn)
    return Applied(
        txn.changes(),
        answers,
        0,
        txn.segments.heads,
        txn.segments.created,
        txn.changed,
        txn.revoked_from,
        txn.tallies.running,
        txn.tallies.activity,
    )
