"""Refuses a durable function's child that would wait behind its own parent."""

from raftsched.core.machine.requests import Refusal
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.records import TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows import relatives
from raftsched.errors import FailedPrecondition
from raftsched.storage import keys


def refusal_of_child(
    txn: Transaction, key: bytes, parent: TaskRecord, child_spec: bytes
) -> Refusal | None:
    """Checks a child whose id has its parent's root. A suspended parent keeps its key's turn."""
    if not txn.order.is_ordered(child := decode_spec(child_spec)):
        return None
    *_, (_, top) = relatives.ancestry(txn, key, parent)
    if not ((spec := decode_spec(top.spec)).keyed and spec.queue == child.queue):
        return None
    message = (
        f"a child with the key {keys.root_of(key)!r} in the ordered queue {child.queue} could not"
        " start until its parent had finished; give it another key or queue, or none"
    )
    return Refusal.of(FailedPrecondition(message, "DEADLOCK"))
