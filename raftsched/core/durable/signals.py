"""Applies `SendSignal`: gives a signal to the task that waits for it, or to its mailbox."""

from raftsched import limits
from raftsched.core.durable import mailbox, waits
from raftsched.core.durable.commands import SendSignal
from raftsched.core.durable.journal import Journal
from raftsched.core.machine import recent_requests
from raftsched.core.machine.requests import Refusal, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.records import FINISHED
from raftsched.core.tasks.spec import ModeKind, decode_spec
from raftsched.errors import FailedPrecondition, NotFound
from raftsched.storage import keys


def memory_keys(command: SendSignal) -> tuple[bytes, bytes | None]:
    """Where the answer to this request is remembered, and where the sender's own id is."""
    key = keys.task(command.tenant, command.id)
    # No other request id begins with these bytes, because they are not UTF-8.
    by_request = keys.request(key, b"\xf8" + command.request_id.encode())
    by_id = keys.request(key, b"\xf7" + f"{command.name}\0{command.signal_id}".encode())
    return by_request, by_id if command.signal_id else None


@applies(SendSignal)
def send_signal(txn: Transaction, command: SendSignal) -> Refusal | None:
    by_request, by_id = memory_keys(command)
    if remembered := recent_requests.recall(txn, by_request):
        return remembered.refusal
    record = txn.fetch(keys.task(command.tenant, command.id))
    is_hidden = record is not None and record.is_outside(command.queues)
    if by_id and not is_hidden and txn.get(by_id) is not None:
        return None
    refusal = _deliver(txn, command)
    if by_id and refusal is None:
        accepted = recent_requests.Remembered(None)
        recent_requests.remember_answer(txn, by_id, accepted, limits.SIGNAL_MEMORY_US)
    else:
        recent_requests.remember(txn, by_request, refusal)
    return refusal


def _deliver(txn: Transaction, command: SendSignal) -> Refusal | None:
    record = txn.fetch(key := keys.task(command.tenant, command.id))
    if record is None or record.is_outside(command.queues):
        return Refusal.of(NotFound(f"there is no task {command.id!r}"))
    if record.state in FINISHED:
        return _refusal(command, f"it is {record.state.name}", "TASK_FINISHED")
    if (mode := decode_spec(record.spec).mode) and mode.kind is not ModeKind.COPY:
        return _refusal(command, "no handler runs it; signal one of its steps, shards or copies")
    journal = Journal(txn, key, record)
    name, payload = command.name, command.payload
    if waits.hand_over(journal, name, payload) or mailbox.add(journal, name, payload):
        return None
    why = (
        f"its mailbox is full, with {journal.durable.signals} signals that it has not received."
        f" The limits are {limits.MAX_MAILBOX_SIGNALS} signals and {limits.MAX_MAILBOX_BYTES} bytes"
    )
    return _refusal(command, why, "MAILBOX_FULL")


def _refusal(command: SendSignal, why: str, reason: str = "") -> Refusal:
    return Refusal.of(FailedPrecondition(f"cannot signal task {command.id!r}: {why}", reason))
