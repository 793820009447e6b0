"""A partition's state machine: applies one log entry and returns the writes that result.

Each command is passed to the function that is marked `@applies` for it; see `requests.py`.
"""

from functools import partial
from typing import Any, get_args

from msgspec import msgpack

from raftsched.core.backup import restore
from raftsched.core.backup.after_loss import (
    ResumeAfterLoss,
    resume_partition,
)
from raftsched.core.backup.restore import Restore
from raftsched.core.machine.entry import Applied, decode_batch, mark_among
from raftsched.core.machine.registry import AnyGroupCommand, AnyPartitionCommand
from raftsched.core.machine.requests import APPLIERS, PartitionCommand
from raftsched.core.machine.transaction import Serials, Transaction
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.ordering import places
from raftsched.core.schedules import runs
from raftsched.core.workflows import pending_work
from raftsched.storage import keys

_decode_command = msgpack.Decoder(AnyPartitionCommand | AnyGroupCommand).decode
_GROUP_COMMANDS = frozenset(get_args(AnyGroupCommand))


def founding_state(now_us: int) -> dict[bytes, bytes | None]:
    """The contents of a new partition's store."""
    # Fencing tokens start at the current time, so they exceed those of any earlier cluster.
    return {keys.COUNTERS: msgpack.encode(Serials(token=now_us, stamp_us=now_us))}


def apply(store: WriteBack, data: bytes | memoryview) -> Applied:
    format_version, now_us, encoded = decode_batch(data)
    batch = [*map(_decode_command, encoded)]
    if batch and _GROUP_COMMANDS.isdisjoint(map(type, batch)):
        return _transact(Transaction(store, now_us, format_version), batch)
    # A transaction always writes the `Serials`. An entry with only restore steps must not open one,
    # or it would overwrite those that are being loaded from the backup.
    if any(isinstance(command, PartitionCommand) for command in batch):
        applied = _transact(Transaction(store, now_us, format_version), batch)
    else:
        applied = Applied({}, [None] * len(batch))
    for position, command in enumerate(batch):
        if isinstance(command, ResumeAfterLoss):
            applied.changes.update(resume_partition(store, now_us, format_version=format_version))
        elif isinstance(command, Restore):
            resume = partial(
                resume_partition, store, now_us, command.taken_us, format_version=format_version
            )
            applied.answers[position] = restore.apply(store, applied.changes, command, resume)
    applied.mark = mark_among(batch)
    return applied


def _transact(txn: Transaction, batch: list[Any]) -> Applied:
    answers = []
    for command in batch:
        applier = APPLIERS.get(type(command))  # `apply` handles the commands that have none.
        answers.append(applier(txn, command) if applier else None)
        if txn.moved_runs or txn.work.moved or txn.work.jobs:
            _follow_up(txn)
        while txn.order.moved:
            places.follow(txn)
    if txn.work.jobs:
        pending_work.store_remaining(txn)
    return Applied(
        txn.changes(),
        answers,
        0,
        txn.segments.heads,
        txn.segments.created,
        txn.changed,
        txn.revoked_from,
        txn.counters.running,
        txn.counters.activity,
    )


def _follow_up(txn: Transaction) -> None:
    """Act on the notes that `tasks/end_hooks.py` left. That can end more tasks, hence the loop."""
    while txn.moved_runs or txn.work.has_work:
        runs.follow(txn)
        pending_work.follow(txn)
