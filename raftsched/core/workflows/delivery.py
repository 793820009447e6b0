"""Applies `Deliver`: hands each message from an outbox to the code that acts on it."""

from raftsched.core.durable import children
from raftsched.core.machine.requests import applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.workflows import dependencies
from raftsched.core.workflows.commands import Deliver
from raftsched.core.workflows.records import ChildOrder, WatchDependency


@applies(Deliver)
def deliver(txn: Transaction, command: Deliver) -> None:
    for message in command.messages:
        if isinstance(message, WatchDependency):
            dependencies.register(txn, message)
        elif isinstance(message, ChildOrder):
            children.carry_out(txn, message)
        else:
            dependencies.apply_update(txn, message)
