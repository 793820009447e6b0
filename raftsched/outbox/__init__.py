"""Submits tasks with an application's own database transaction.

`submit_in` writes a task to an outbox table in the caller's transaction, and a `Relay` delivers the
committed rows to the cluster. No database driver is imported until the application has done so, or
a relay needs it.
"""

from raftsched.outbox.connections import (
    create_table,
    create_table_async,
    submit_in,
    submit_in_async,
)
from raftsched.outbox.relay import Relay
from raftsched.outbox.table import FailedRow

__all__ = [
    "FailedRow",
    "Relay",
    "create_table",
    "create_table_async",
    "submit_in",
    "submit_in_async",
]
