"""The commands that time triggers: firing timers, expiring tasks and deleting old history."""

from raftsched.core.machine.requests import applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import lifecycle
from raftsched.core.tasks.commands import Expire, Fire, Sweep
from raftsched.core.tasks.records import State
from raftsched.core.tasks.spec import decode_spec
from raftsched.storage import keys


@applies(Fire)
def fire(txn: Transaction, command: Fire) -> None:
    txn.segments.load(command.timers)
    for timer in command.timers:
        txn.segments.fire(timer)
    txn.segments.raise_floors(command.timers)


@applies(Expire)
def expire(txn: Transaction, command: Expire) -> None:
    for key, record in txn.listed_tasks(_members(txn, command.deadlines)):
        spec = decode_spec(record.spec)
        lifecycle.take_out(txn, key, record, spec)
        lifecycle.finish(txn, key, record, spec, State.EXPIRED, lifecycle.MISSED_DEADLINE)
    txn.segments.raise_floors(command.deadlines)


@applies(Sweep)
def sweep(txn: Transaction, command: Sweep) -> None:
    task_keys = []
    for key in _members(txn, command.history):
        if key.startswith(keys.TASKS):
            task_keys.append(key)
        else:
            txn.put(key, None)
    for spec, tasks in lifecycle.by_spec(txn.listed_tasks(task_keys)):
        lifecycle.taken_out(txn, tasks, spec)
        for key, record in tasks:
            lifecycle.sweep(txn, key, record, spec)
    for segment in command.history:
        txn.segments.members(segment).clear()
    txn.segments.raise_floors(command.history)


def _members(txn: Transaction, segments: list[bytes]) -> list[bytes]:
    txn.segments.load(segments)
    return [key for segment in segments for key in txn.segments.members(segment)]
