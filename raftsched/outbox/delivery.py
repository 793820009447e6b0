"""Sends a batch of an outbox's rows to the cluster, and records what became of each.

Nothing here relies on a lock. The cluster accepts a row only once, and only after the row that it
names as `after`, so relays may crash, stall or overlap.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from raftsched import limits
from raftsched.client.clients import BaseClient
from raftsched.client.tasks.batch import submitter
from raftsched.client.transport.steps import run
from raftsched.errors import QuotaExceeded, RaftschedError
from raftsched.outbox.table import Row, Table
from raftsched.v1.task_service_pb2 import SubmitTaskRequest, SubmitTasksRequest

logger = logging.getLogger("raftsched.outbox")

# The spare day allows for a slow call, and for clocks that were set meanwhile.
OLDEST_US = limits.OUTBOX_MEMORY_US - limits.DAY_US
_TOO_OLD = (
    f"TOO_OLD: it was written over {OLDEST_US // limits.DAY_US} days ago, so the cluster may have"
    " forgotten an earlier delivery of it"
)
_DAMAGED = "DAMAGED: the row does not hold a task that submit_in wrote"


@dataclass
class Outcome:
    """What became of one batch."""

    read: int = 0
    delivered: int = 0
    # The last error that was no fault of a row's own, and that may pass.
    transient_error: RaftschedError | None = None


def deliver_batch(table: Table, client: BaseClient, *, count_age: bool = True) -> Outcome:
    """Deliver the first rows that are ready. Without `count_age`, delays start only now."""
    rows = table.ready()
    delivery = _Delivery(table, client, Outcome(len(rows)))
    for request, its_rows in delivery.requests_for(rows, count_age):
        delivery.send(request, its_rows)
    return delivery.record()


class _Delivery:
    def __init__(self, table: Table, client: BaseClient, outcome: Outcome) -> None:
        self._table = table
        self._client = client
        self._outcome = outcome
        self._failed_keys: set[str] = set()
        # The rows' positions, by their error and by whether it is a refusal.
        self._failures: dict[tuple[str, bool], list[int]] = defaultdict(list)

    def requests_for(
        self, rows: list[Row], count_age: bool
    ) -> Iterator[tuple[SubmitTasksRequest, list[Row]]]:
        """One request for each tenant."""
        requests: dict[str, tuple[SubmitTasksRequest, list[Row]]] = {}
        last_of_key: dict[str, str] = {}
        for row in rows:
            if row.order_key in self._failed_keys or (stored := self._checked(row)) is None:
                continue
            sent = stored.task.outbox_row
            sent.after = last_of_key.get(row.order_key, "")
            last_of_key[row.order_key] = sent.id
            if count_age and (stored.task.HasField("delay") or stored.task.HasField("max_delay")):
                sent.age.FromMicroseconds(max(row.age_us, 0))
            if stored.tenant not in requests:
                request = SubmitTasksRequest(tenant=stored.tenant, submitter=submitter())
                requests[stored.tenant] = request, []
            request, its_rows = requests[stored.tenant]
            request.tasks.append(stored.task)
            its_rows.append(row)
        return iter(requests.values())

    def send(self, request: SubmitTasksRequest, rows: list[Row]) -> None:
        call = run(self._client.operations.submit_prepared(request))
        delivered = [row.position for index, row in enumerate(rows) if index not in call.errors]
        self._table.delete(delivered)
        self._outcome.delivered += len(delivered)
        blamed_keys: set[str] = set()
        for index, error in sorted(call.errors.items()):
            row, task = rows[index], request.tasks[index]
            if row.order_key in blamed_keys:
                continue  # It waits behind an earlier row, and is sent again after that one.
            blamed_keys.add(row.order_key)
            # An error of the whole call, such as a bad token, says nothing about this row.
            is_own = call.results is not None and call.results[index].error.message == error.message
            may_pass = error.retryable or isinstance(error, QuotaExceeded)
            if error.reason == "UNKNOWN_DEPENDENCY":
                may_pass = self._table.has_task_before(row.position, task.depends_on)
            if error.reason == "OUT_OF_ORDER":
                may_pass = True  # The row before it was accepted on a later try than this one.
            if is_own and not may_pass:
                self._refuse(row, f"{error.reason}: {error.message}")
            else:
                self._failures[f"{error.reason}: {error.message}", False].append(row.position)
                self._outcome.transient_error = error

    def record(self) -> Outcome:
        for (error, refused), positions in self._failures.items():
            self._table.fail(positions, error, refused)
        return self._outcome

    def _checked(self, row: Row) -> SubmitTaskRequest | None:
        try:
            stored = SubmitTaskRequest.FromString(bytes(row.request))
        except (DecodeError, TypeError):
            stored = SubmitTaskRequest()
        if not stored.task.outbox_row.id:
            self._refuse(row, _DAMAGED)
        elif row.unchecked_us > OLDEST_US:
            self._refuse(row, _TOO_OLD)
        else:
            return stored
        return None

    def _refuse(self, row: Row, error: str) -> None:
        logger.error("Outbox row %d was refused, and is kept: %s", row.position, error)
        self._failed_keys.add(row.order_key)
        self._failures[error, True].append(row.position)
