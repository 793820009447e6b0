"""The test cluster's part of batch handlers: it holds items until their batches are complete."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from raftsched.client.clients import Client
from raftsched.client.enums import State
from raftsched.limits import SECOND_US
from raftsched.timing.clock import ceil_ms
from raftsched.v1.task_pb2 import OUTCOME_CANCELLED
from raftsched.v1.worker_service_pb2 import LeasedTask, Report
from raftsched.worker.batching.context import BatchContext, report_for
from raftsched.worker.batching.gathering import Gatherer
from raftsched.worker.execution.invoke import Ending, report_of
from raftsched.worker.handler import Handler
from raftsched.worker.task_context import Context


class PendingBatches:
    """Leased items whose handlers have not been called. Times are the cluster's virtual ones."""

    def __init__(self, handlers: Mapping[str, Handler], client: Client) -> None:
        self._handlers = handlers
        self._client = client
        self._gatherer: Gatherer[Context] = Gatherer()
        self._complete: deque[list[Context]] = deque()

    def add(self, tasks: Iterable[LeasedTask], now_us: int) -> None:
        now_s = now_us / SECOND_US
        for task in tasks:
            limits = self._handlers[task.type].batch
            assert limits is not None
            closed = self._gatherer.add(Context(task), limits, now_s, now_s)
            self._complete += [group.items for group in closed]

    def close_due(self, now_us: int) -> None:
        now_s = (now_us + 1) / SECOND_US  # The microsecond makes up for a float's rounding.
        self._complete += [group.items for group in self._gatherer.close_due(now_s)]

    def closing_times_ms(self, now_us: int) -> list[int]:
        """When the batches that are gathering will be due, if that is still ahead."""
        times_us = (round(group.closes_s * SECOND_US) for group in self._gatherer)
        return [ceil_ms(each) for each in times_us if each > now_us]

    def take(self) -> BatchContext | None:
        """The next complete batch."""
        if not self._complete:
            return None
        batch = BatchContext(self._complete.popleft())
        self.pass_on_cancels(batch)
        return batch

    def pass_on_cancels(self, batch: BatchContext) -> None:
        for item in self._revoked(batch.members):
            item.cancel()
        if all(item.cancelled for item in batch.members):
            batch.cancel()

    def drop_revoked(self) -> list[Report]:
        """Take cancelled items out of the batches that are gathering, and return their reports."""
        revoked = self._revoked([item for group in self._gatherer for item in group.items])
        for item in revoked:
            self._gatherer.remove(item)
        return [report_of(item.leased, OUTCOME_CANCELLED) for item in revoked]

    def _revoked(self, items: Sequence[Context]) -> list[Context]:
        tasks = self._client.get_many([item.task_id for item in items]) if items else {}
        return [
            item
            for item in items
            if (task := tasks.get(item.task_id)) is None
            or task.state is not State.RUNNING
            or task.attempts[-1].fencing_token != item.fencing_token
        ]


def reports_of(batch: BatchContext) -> list[Report]:
    """A report for each member of a batch whose handler has ended."""
    endings: dict[Context, Ending] = {
        each: batch.endings[each]
        if each in batch.endings
        else report_of(each.leased, OUTCOME_CANCELLED)
        for each in batch.members
    }
    return [report_for(*each) for each in batch.with_logs(endings).items()]
