"""A journal in memory for `testing.context`, in which nothing has to be waited for."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta

from raftsched.client.transport.steps import Steps
from raftsched.client.values import payloads
from raftsched.v1 import journal_service_pb2 as pb
from raftsched.v1 import task_pb2
from raftsched.v1.worker_service_pb2 import Report
from raftsched.worker.durable.exceptions import Suspended
from raftsched.worker.durable.replay import Replay

_KINDS: dict[str | None, task_pb2.EntryKind.ValueType] = {
    "step": task_pb2.ENTRY_KIND_STEP,
    "sleep": task_pb2.ENTRY_KIND_SLEEP,
    "receive": task_pb2.ENTRY_KIND_RECEIVE,
    "start": task_pb2.ENTRY_KIND_CHILD,
    "join": task_pb2.ENTRY_KIND_JOIN,
}


class FakeReplay(Replay):
    """No later attempt will come, so a cancel is raised in this one, which may then compensate."""

    def begin(self, may_block: bool) -> Steps[None]:
        yield from ()

    def raise_if_stopped(self) -> None:
        if self.context.cancelled and not self._was_cancelled:
            self.cancel_pending = True
        if self._has_stopped:
            raise Suspended


class FakeJournal:
    """Decides every entry at once. `run_child` gives a child's outcome when it is first joined."""

    def __init__(
        self,
        task_id: str,
        signals: Mapping[str, Iterable[object]],
        run_child: Callable[[str, task_pb2.NewTask], Report],
    ) -> None:
        self.steps: list[str] = []
        self.sleeps: list[timedelta | datetime] = []
        self._task_id = task_id
        self._signals = {name: deque(map(payloads.encode, sent)) for name, sent in signals.items()}
        self._run_child = run_child
        self._entries: list[pb.JournalEntry] = []
        self._unjoined: dict[int, task_pb2.NewTask] = {}  # by position

    def read(self, request: pb.ReadJournalRequest) -> Steps[pb.ReadJournalResponse]:
        yield from ()
        first = max(request.from_position - 1, 0)
        entries = self._entries[first:][: request.page_size or None]
        return pb.ReadJournalResponse(entries=entries)

    def write(
        self, writes: list[pb.JournalWrite], may_block: bool, is_repeat: bool
    ) -> Steps[Sequence[pb.WriteResult]]:
        yield from ()
        return [pb.WriteResult(entry=self._decide(write)) for write in writes]

    def _decide(self, write: pb.JournalWrite) -> pb.JournalEntry:
        entry = pb.JournalEntry(
            kind=_KINDS[write.WhichOneof("kind")],
            name=write.name,
            count=write.count,
            position=len(self._entries) + 1,
            status=pb.ENTRY_STATUS_SUCCEEDED,
        )
        self._entries.append(entry)
        if write.cancelled:
            entry.status = pb.ENTRY_STATUS_CANCELLED
        elif write.HasField("step"):
            self._step(entry, write.step)
        elif write.HasField("sleep"):
            sleep = write.sleep
            is_instant = sleep.HasField("wake_time")
            until = sleep.wake_time.ToDatetime(UTC) if is_instant else sleep.duration.ToTimedelta()
            self.sleeps.append(until)
        elif write.HasField("receive"):
            self._receive(entry, write.receive)
        elif write.HasField("start"):
            entry.status = pb.ENTRY_STATUS_STARTED
            entry.child_id = write.start.task.id or f"{self._task_id}~~{entry.position}"
            self._unjoined[entry.position] = write.start.task
        else:
            for position in write.join.children:
                if (task := self._unjoined.pop(position, None)) is not None:
                    self._end_child(self._entries[position - 1], task)
        return entry

    def _step(self, entry: pb.JournalEntry, step: pb.StepWrite) -> None:
        self.steps.append(entry.name)
        entry.result = step.result
        if step.failed_tries:
            is_final = not step.HasField("retry_after")
            entry.status = pb.ENTRY_STATUS_FAILED if is_final else pb.ENTRY_STATUS_PENDING
            entry.failed_tries, entry.error = step.failed_tries, step.error
            entry.error_details = step.error_details

    def _receive(self, entry: pb.JournalEntry, receive: pb.ReceiveWrite) -> None:
        if waiting := self._signals.get(entry.name):
            entry.result = waiting.popleft()
        elif receive.HasField("timeout"):
            entry.status = pb.ENTRY_STATUS_TIMED_OUT
        else:
            raise RuntimeError(
                f"the handler would wait for ever for signal {entry.name!r}. Give it one, as in"
                f" testing.context(signals={{{entry.name!r}: [True]}})"
            )

    def _end_child(self, entry: pb.JournalEntry, task: task_pb2.NewTask) -> None:
        report = self._run_child(entry.child_id, task)
        succeeded = report.outcome == task_pb2.OUTCOME_SUCCEEDED
        entry.status = pb.ENTRY_STATUS_SUCCEEDED if succeeded else pb.ENTRY_STATUS_FAILED
        entry.result, entry.error = report.result, report.error
