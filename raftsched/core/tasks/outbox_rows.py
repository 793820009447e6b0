"""Applies each row of an application's outbox once, and after the row before it.

A relay may send a row again long after the first time. By then its task may have been cancelled,
replaced or swept, so the task cannot tell that the row is a repeat. A separate record does.
"""

from msgspec import msgpack

from raftsched import ids
from raftsched.core.machine import recent_requests
from raftsched.core.machine.requests import Refusal
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.commands import OutboxRow, SubmitOutcome
from raftsched.errors import FailedPrecondition
from raftsched.limits import OUTBOX_MEMORY_US
from raftsched.storage import keys


def row_key(tenant: str, task_id: str, row_id: str) -> bytes:
    """It is under the id's root, so that the rows of one key can find each other."""
    # No request id begins with this byte, because it is not UTF-8.
    return keys.request(keys.task(tenant, ids.root_of(task_id)), b"\xff" + row_id.encode())


def answer_without_applying(
    txn: Transaction, tenant: str, task_id: str, row: OutboxRow
) -> SubmitOutcome | Refusal | None:
    """The answer for a row that is a repeat or is out of order. None if it is to be applied."""
    if (stored := txn.get(row_key(tenant, task_id, row.id))) is not None:
        return msgpack.decode(stored, type=SubmitOutcome)
    if row.after and txn.get(row_key(tenant, task_id, row.after)) is None:
        return Refusal.of(FailedPrecondition("the row before it is not stored", "OUT_OF_ORDER"))
    return None


def remember(
    txn: Transaction, tenant: str, task_id: str, row: OutboxRow, answer: SubmitOutcome | Refusal
) -> None:
    """A refusal is not remembered, so that the row can be tried again."""
    if isinstance(answer, SubmitOutcome):
        key = row_key(tenant, task_id, row.id)
        recent_requests.remember_answer(txn, key, answer, OUTBOX_MEMORY_US)
