"""A partition's state machine."""

from collections.abc import Callable
from typing import Any

from msgspec import msgpack

from raftsched.core import commands, defaults, leases, operations, submit, upkeep
from raftsched.core.keyed import changes as key_changes
from raftsched.core.keyed.commands import KeyCommand, ReviewKeys, SetKeyLimits, SortByKey
from raftsched.core.machine import Applied, decode_batch, mark_among
from raftsched.core.permits.messages import PutLedger
from raftsched.core.permits.records import put_ledger
from raftsched.core.schedules import runs, ticks, writes
from raftsched.core.schedules.commands import ChangeSchedule, PutSchedules, ScheduleCommand, Tick
from raftsched.core.transaction import Counters, Transaction
from raftsched.core.write_back import WriteBack
from raftsched.storage import keys

_APPLY: dict[type, Callable[[Transaction, Any], object]] = {
    commands.Mark: lambda txn, command: None,
    commands.Submit: submit.submit,
    commands.Change: operations.change,
    commands.Grant: leases.grant,
    commands.Complete: leases.complete,
    commands.Reclaim: leases.reclaim,
    commands.Fire: upkeep.fire,
    commands.Expire: upkeep.expire,
    commands.Sweep: upkeep.sweep,
    defaults.CopyDefaults: defaults.copy_defaults,
    PutSchedules: writes.put,
    ChangeSchedule: writes.change,
    Tick: ticks.tick,
    SetKeyLimits: key_changes.set_limits,
    ReviewKeys: key_changes.review,
    SortByKey: key_changes.sort,
    PutLedger: put_ledger,
}
_decode_command = msgpack.Decoder(
    commands.Command | defaults.CopyDefaults | ScheduleCommand | KeyCommand | PutLedger
).decode


def founding_state(now_us: int) -> dict[bytes, bytes | None]:
    # Tokens start at the time, so that they are above those of any cluster before this one.
    return {keys.COUNTERS: msgpack.encode(Counters(token=now_us, stamp_us=now_us))}


def apply(store: WriteBack, data: bytes | memoryview) -> Applied:
    now_us, encoded = decode_batch(data)
    txn = Transaction(store, now_us)
    batch = [_decode_command(command) for command in encoded]
    answers = []
    for command in batch:
        answers.append(_APPLY[type(command)](txn, command))
        if txn.moved_runs:
            runs.follow(txn)
    return Applied(
        txn.changes(),
        answers,
        mark_among(batch),
        txn.segments.heads,
        txn.segments.created,
        txn.changed,
        txn.revoked_from,
        txn.tallies.running,
    )
