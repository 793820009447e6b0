"""`BatchContext`, which `raftsched.context()` returns within a batch handler."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from raftsched import limits
from raftsched.v1.task_pb2 import OUTCOME_SUCCEEDED, PRIORITY_NORMAL
from raftsched.v1.worker_service_pb2 import LeasedTask, Report
from raftsched.worker.execution.invoke import Ending, report_of
from raftsched.worker.execution.notes import Transcript
from raftsched.worker.task_context import Context

# The copies of a batch's log share this much, so that a large batch does not store 16 KiB an item.
LOG_COPIES_BYTES = 256 * limits.KIB
_SHORTEST_COPY_BYTES = 256


class BatchContext(Context):
    """The context of one call of a batch handler. Each item has its own too, in `items`."""

    def __init__(self, members: Sequence[Context]) -> None:
        Context.__init__(self, _lease_for([each.leased for each in members]))
        self.members = members
        self.given = list(members)  # those in the handler's list, once it has been called
        self.endings: dict[Context, Ending] = {}  # once it has returned

    def __repr__(self) -> str:
        return f"<Context of a batch of {len(self.given)} {self.type} tasks>"

    @property
    def items(self) -> list[Context]:
        return self.given

    @property
    def task_id(self) -> str:
        """The first item's id."""
        return (self.given or self.members)[0].task_id

    @property
    def labels(self) -> dict[str, str]:
        return _shared([each.labels for each in self.given])

    @property
    def headers(self) -> dict[str, str]:
        return _shared([each.headers for each in self.given])

    @property
    def idempotency_key(self) -> str:
        _refuse("idempotency_key")

    @property
    def fencing_token(self) -> int:
        _refuse("fencing_token")

    @property
    def inputs(self) -> dict[str, Any]:
        _refuse("inputs")

    def cancel(self) -> None:
        super().cancel()
        for each in self.members:
            each.cancel()

    def logs_for(self, items: Sequence[Context]) -> list[Transcript]:
        """The batch's log for each of these: whole for the first, and maybe cut for the others."""
        whole = self.open_notes().output
        share = max(LOG_COPIES_BYTES // len(items), _SHORTEST_COPY_BYTES)
        copy = whole
        if len(text := whole.text().encode()) > share:
            copy = Transcript(min(share, limits.MAX_LOG_BYTES // 2))
            copy.add(text)
            copy.preface = f"[Task {items[0].task_id} has the batch's whole log.]\n"
        return [whole] + [copy] * (len(items) - 1)

    def with_logs(self, endings: Mapping[Context, Ending]) -> dict[Context, Ending]:
        """Add the batch's log, if there is one, to its items' reports."""
        if not (endings and self.notes and self.notes.output.text()):
            return dict(endings)
        logs = self.logs_for(list(endings))
        texts = {each: self.encoded(each.text(), limits.MAX_LOG_BYTES) for each in set(logs)}
        reports: dict[Context, Ending] = {}
        for (item, ending), log in zip(endings.items(), logs, strict=True):
            report = reports[item] = report_for(item, ending)
            report.log = report.log or texts[log]
        return reports


def report_for(item: Context, ending: Ending) -> Report:
    """An item's report of an ending, which may be that of its whole batch."""
    task = item.leased
    if isinstance(ending, bytes):
        report = report_of(task, OUTCOME_SUCCEEDED)
        report.result = ending
        return report
    report = Report()
    report.CopyFrom(ending)
    report.task_id, report.fencing_token, report.tenant = task.id, task.fencing_token, task.tenant
    return report


def _lease_for(tasks: list[LeasedTask]) -> LeasedTask:
    """Describe the batch as one task, so that a slot, a timeout and a stop work as for any other.

    It may run for as long as any of its items may. Its id is what the worker's log calls it.
    """
    first, every = tasks[0], [task.options for task in tasks]
    batch = LeasedTask(
        id=first.id if len(tasks) == 1 else f"{first.id} and {len(tasks) - 1} more",
        tenant=first.tenant,
        type=first.type,
        attempt=max(task.attempt for task in tasks),
        scheduled_time=first.scheduled_time,
        due_time=first.due_time if first.HasField("due_time") else None,
    )
    options = batch.options
    options.queue = first.options.queue
    options.priority = min(each.priority or PRIORITY_NORMAL for each in every)
    options.exclusive = any(each.exclusive for each in every)
    options.cancel_grace.FromNanoseconds(max(each.cancel_grace.ToNanoseconds() for each in every))
    if all(timeouts_ns := [each.timeout.ToNanoseconds() for each in every]):
        options.timeout.FromNanoseconds(max(timeouts_ns))
    return batch


def _shared(every: list[dict[str, str]]) -> dict[str, str]:
    first = every[0] if every else {}
    return {name: v for name, v in first.items() if all(each.get(name) == v for each in every)}


def _refuse(name: str) -> NoReturn:
    raise RuntimeError(
        f"a batch has no {name}, but each of its items has: use context().items[i].{name}"
    )
