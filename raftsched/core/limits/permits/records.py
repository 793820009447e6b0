"""Stores each tenant's permit ledger, and reads how many of its tasks a partition is running."""

from collections.abc import Iterator

from msgspec import msgpack

from raftsched.core.limits.permits.messages import Flow, PermitLedger, PutLedger
from raftsched.core.machine.requests import applies
from raftsched.core.machine.transaction import Transaction
from raftsched.storage import keys
from raftsched.storage.interface import Store


@applies(PutLedger)
def put_ledger(txn: Transaction, command: PutLedger) -> None:
    txn.put(keys.ledger(command.tenant), msgpack.encode(command.ledger))


def read_ledger(store: Store, tenant: str) -> PermitLedger:
    stored = store.get(keys.ledger(tenant))
    return PermitLedger() if stored is None else msgpack.decode(stored, type=PermitLedger)


def read_running(store: Store, tenant: str) -> Iterator[tuple[Flow, int]]:
    prefix = keys.running_of(tenant)
    for key, stored in store.scan(prefix, keys.end_of(prefix)):
        _, queue, task_type = keys.parts_of_running(key)
        yield (queue, task_type), msgpack.decode(stored)[0]
