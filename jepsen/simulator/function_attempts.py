"""One attempt of a durable function, carried out as the public protocol tells a worker to."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from google.protobuf.message import Message
from msgspec import json

from jepsen.history import Decided, Event, Place, Tried
from jepsen.random_functions import COMPENSATION, ORIGIN_LABEL, STEP_TRIES, Operation, Plan
from raftsched.client.enums import EntryKind, EntryStatus
from raftsched.client.tasks.journals import JournalEntry
from raftsched.errors import RaftschedError, error_from
from raftsched.limits import SECOND_US
from raftsched.v1 import journal_service_pb2 as pb
from raftsched.v1 import task_pb2
from raftsched.v1.worker_service_pb2 import LeasedTask, Report

FUNCTION = "function"  # The type of such tasks, and how their ids begin.
_CRASH_SHARE = 0.05  # The share of steps after which the attempt fails, before their record.
_GIVE_UP_SHARE = 0.4  # Likewise, of the writes that got no answer.


def new_function(plan: Plan) -> task_pb2.NewTask:
    task = task_pb2.NewTask(type=FUNCTION, payload=json.encode(plan))
    task.options.max_attempts = task.options.max_lost_leases = 99
    task.options.retry_delay.FromMilliseconds(10)
    task.options.max_retry_delay.FromMilliseconds(100)
    return task


class _Ended(Exception):
    def __init__(self, outcome: task_pb2.Outcome.ValueType, **fields: Any) -> None:
        self.report = Report(outcome=outcome, **fields)


class _Cancelled(Exception):
    pass


@dataclass(frozen=True)
class Surroundings:
    """What an attempt needs of the worker that runs it."""

    random: Random
    events: list[Event]
    now_us: Callable[[], int]
    sleep: Callable[[float], Awaitable[None]]
    # Calls a method of JournalService once, and returns None if there was no answer.
    try_call: Callable[[str, Message], Awaitable[Any]]


class FunctionAttempt:
    def __init__(self, task: LeasedTask, worker: Surroundings) -> None:
        self._task = task
        self._worker = worker
        self._plan = json.decode(task.payload, type=Plan)
        self._entries: dict[Place, pb.JournalEntry] = {}
        self._children: list[Place] = []
        self._is_cancel_pending = task.cancel_pending

    async def run(self) -> Report:
        try:
            report = await self._run()
        except _Ended as ended:
            report = ended.report
        except RaftschedError as error:
            if error.reason != "STALE_TOKEN":
                raise
            report = Report(outcome=task_pb2.OUTCOME_FAILED, error=error.message)
        report.task_id, report.fencing_token = self._task.id, self._task.fencing_token
        return report

    async def write_late(self) -> None:
        """Try to record one more step, as an attempt would that had been frozen for long."""
        place, value = Place(self._plan.round, EntryKind.STEP, "late", 0), self._new_value()
        self._note_try(place, value=value)
        write = self._new_write(place, step=pb.StepWrite(result=value.encode()))
        request = pb.WriteJournalRequest(writes=[write])
        response = await self._worker.try_call("WriteJournal", request)
        if response and not response.results[0].HasField("error"):
            self._note_decision(place, EntryStatus.SUCCEEDED, value)

    async def _run(self) -> Report:
        if self._task.journal_entries:
            await self._read()
        try:
            for operation in self._plan.operations:
                await self._perform(operation)
        except _Cancelled:
            await self._perform(COMPENSATION)
            return Report(outcome=task_pb2.OUTCOME_CANCELLED)
        if plan := self._plan.next:
            return Report(outcome=task_pb2.OUTCOME_RESTARTED, next_payload=json.encode(plan))
        if self._plan.fails:
            return Report(outcome=task_pb2.OUTCOME_FAILED_PERMANENTLY, error="as planned")
        return Report(outcome=task_pb2.OUTCOME_SUCCEEDED, result=b"%d" % self._task.fencing_token)

    async def _perform(self, operation: Operation) -> None:
        place = Place.of(operation, self._plan.round)
        entry = self._entries.get(place)
        while entry is None or entry.status == pb.ENTRY_STATUS_PENDING:
            if entry and not self._is_cancel_pending and _is_waiting(entry):
                raise _Ended(task_pb2.OUTCOME_SUSPENDED, waits_for=[entry.position])
            write = await self._write_for(operation, place, entry.failed_tries if entry else 0)
            entry = self._entries[place] = await self._send(write)
        if operation.kind is EntryKind.JOIN:
            await self._note_join(place, entry)
        else:
            self._note_decision(place, *Decided.outcome_of(JournalEntry.of(entry)))
        if entry.status == pb.ENTRY_STATUS_CANCELLED:
            self._is_cancel_pending = False
            raise _Cancelled
        if operation.kind is EntryKind.CHILD:
            self._children.append(place)

    async def _write_for(self, operation: Operation, place: Place, tries: int) -> pb.JournalWrite:
        write, wait_us = self._new_write(place), round((operation.seconds or 0) * SECOND_US)
        write.cancelled, until_us = self._is_cancel_pending, self._worker.now_us() + wait_us
        match operation.kind:
            case EntryKind.STEP:
                write.step.SetInParent()
                if not write.cancelled:
                    await self._try_step(operation, place, write.step, tries)
            case EntryKind.SLEEP:
                self._note_try(place, until_us=until_us)
                if operation.until_instant:
                    write.sleep.wake_time.FromMicroseconds(until_us)
                else:
                    write.sleep.duration.FromMicroseconds(wait_us)
            case EntryKind.RECEIVE:
                self._note_try(place, until_us=until_us)
                write.receive.SetInParent()
                if operation.seconds is not None:
                    write.receive.timeout.FromMicroseconds(wait_us)
            case EntryKind.CHILD:
                assert operation.child is not None
                child, parent = write.start.task, (self._task.id, place.round)
                child.CopyFrom(new_function(operation.child))
                child.key = operation.key_of_child(*parent) or ""
                child.options.labels[ORIGIN_LABEL] = operation.origin_of_child(*parent)
            case EntryKind.JOIN:
                write.join.children.extend(self._entries[each].position for each in self._children)
        return write

    async def _try_step(
        self, step: Operation, place: Place, write: pb.StepWrite, failed_tries: int
    ) -> None:
        random = self._worker.random
        if not self._entries:
            await self._send(self._new_write(place, begin=pb.BeginWrite()))
        await self._worker.sleep(step.seconds or 0)
        self._note_try(place, value=(value := self._new_value()))
        if random.random() < _CRASH_SHARE:
            raise _Ended(task_pb2.OUTCOME_FAILED, error="it crashed")
        if random.random() >= step.failure_share:
            write.result = value.encode()
            return
        write.failed_tries, write.error = failed_tries + 1, value
        if write.failed_tries < STEP_TRIES:
            write.retry_after.FromMilliseconds(random.choice([0, 100]))

    async def _note_join(self, place: Place, join: pb.JournalEntry) -> None:
        is_cancelled = join.status == pb.ENTRY_STATUS_CANCELLED
        statuses = {self._entries[each].status for each in self._children}
        if pb.ENTRY_STATUS_STARTED in statuses and not is_cancelled:
            await self._read()
        for child in (JournalEntry.of(self._entries[each]) for each in self._children):
            end = (EntryStatus.CANCELLED, b"") if is_cancelled else (child.status, child.raw_result)
            self._note_decision(place.of_joined(child.child_id or ""), end[0], end[1].decode())

    async def _read(self) -> None:
        request = pb.ReadJournalRequest(id=self._task.id, fencing_token=self._task.fencing_token)
        while not (page := await self._worker.try_call("ReadJournal", request)):
            pass
        for entry in page.entries:
            self._entries[Place.of(JournalEntry.of(entry), self._plan.round)] = entry

    async def _send(self, write: pb.JournalWrite) -> pb.JournalEntry:
        request = pb.WriteJournalRequest(writes=[write])
        while True:
            if response := await self._worker.try_call("WriteJournal", request):
                result: pb.WriteResult = response.results[0]
                if not result.HasField("error"):
                    if result.result_as_written:
                        result.entry.result = write.step.result
                    return result.entry
                error = error_from(result.error.code, result.error.reason, result.error.message)
                if not error.retryable:
                    raise error
                await self._worker.sleep(0.05)
            if self._worker.random.random() < _GIVE_UP_SHARE:
                raise _Ended(task_pb2.OUTCOME_FAILED, error="it crashed with a write in doubt")

    def _new_write(self, place: Place, **fields: Any) -> pb.JournalWrite:
        task_id, token = self._task.id, self._task.fencing_token
        return pb.JournalWrite(
            task_id=task_id, fencing_token=token, name=place.name, count=place.count, **fields
        )

    def _new_value(self) -> str:
        return str(self._worker.random.getrandbits(48))

    def _note_try(self, place: Place, value: str = "", until_us: int = 0) -> None:
        task, now_us = self._task, self._worker.now_us()
        self._worker.events.append(
            Tried(task.id, task.fencing_token, place, now_us, value, until_us)
        )

    def _note_decision(self, place: Place, status: EntryStatus, value: str) -> None:
        task, now_us = self._task, self._worker.now_us()
        self._worker.events.append(
            Decided(task.id, task.fencing_token, place, now_us, status, value)
        )


def _is_waiting(entry: pb.JournalEntry) -> bool:
    """Whether only the cluster can take a pending entry further."""
    if entry.kind == task_pb2.ENTRY_KIND_STEP:
        return entry.HasField("wake_time")
    return entry.kind != task_pb2.ENTRY_KIND_CHILD
