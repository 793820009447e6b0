"""The operations that the cluster decides: sleeps, signals, and starting and joining children."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec

from raftsched.client.tasks.new_task import NewTask
from raftsched.client.tasks.records import StoredTask, TaskError
from raftsched.client.values import payloads
from raftsched.client.values.signature import Mismatch, Signature
from raftsched.client.values.times import Seconds, set_duration, set_instant
from raftsched.errors import AlreadyExists, FailedPrecondition, InvalidArgument
from raftsched.v1 import journal_service_pb2 as pb
from raftsched.v1 import task_pb2
from raftsched.worker.durable.driving import Work
from raftsched.worker.durable.exceptions import recorded
from raftsched.worker.durable.replay import MOST_BYTES, MOST_WRITES, Key, Replay
from raftsched.worker.durable.steps import converter_of, read_record

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Child:
    """A task that `ctx.start` has started. Give it to `ctx.join`."""

    id: str
    type: str
    _key: Key = field(repr=False)
    _signature: Signature | None = field(repr=False, compare=False)


class Sleep:
    def __init__(self, replay: Replay, name: str, until: Seconds | datetime) -> None:
        self._replay = replay
        self._key = replay.claim(task_pb2.ENTRY_KIND_SLEEP, name)
        self._until = until

    def recorded(self) -> pb.JournalEntry | None:
        return self._replay.known(self._key)

    def perform(self, may_block: bool) -> Work[pb.JournalEntry]:
        write = self._replay.new_write(self._key)
        # On a replay, a duration such as `deadline - now` may have become negative.
        until = 0 if self._key in self._replay.entries else self._until
        if isinstance(until, datetime):
            set_instant(write.sleep.wake_time, until, "the end of a sleep")
        else:
            set_duration(write.sleep.duration, until, "the length of a sleep")
        return (yield from self._replay.write([write], may_block))[0]

    def outcome(self, entry: pb.JournalEntry) -> None:
        pass


class Receive(Generic[T]):
    def __init__(self, replay: Replay, name: str, kind: Any, timeout: Seconds | None) -> None:
        self._replay = replay
        self._key = replay.claim(task_pb2.ENTRY_KIND_RECEIVE, name)
        self._timeout = timeout
        try:
            self._converter = converter_of(kind, None)
        except Mismatch as error:
            raise InvalidArgument(f"the type of signal {name!r}: {error}") from None

    def recorded(self) -> pb.JournalEntry | None:
        return self._replay.known(self._key)

    def perform(self, may_block: bool) -> Work[pb.JournalEntry]:
        write = self._replay.new_write(self._key)
        write.receive.SetInParent()
        if self._timeout is not None and self._key not in self._replay.entries:
            set_duration(write.receive.timeout, self._timeout, "timeout")
        return (yield from self._replay.write([write], may_block))[0]

    def outcome(self, entry: pb.JournalEntry) -> T:
        if entry.status == pb.ENTRY_STATUS_TIMED_OUT:
            raise recorded(TimeoutError(f"no signal {entry.name!r} came in time"))
        data = read_record(self._replay, entry.result, f"signal {entry.name!r}", bytes)
        try:
            value: T = self._converter.decode(data or b"null")
        except (ValueError, RecursionError) as error:
            # Anyone may send anything, so the function must be able to skip it and wait again.
            message = f"signal {entry.name!r} does not fit its type: {error}"
            raise InvalidArgument(message) from None
        return value


class Start:
    """Starts any number of children, in writes of a bounded size."""

    def __init__(self, replay: Replay, tasks: Iterable[NewTask], name: str | None) -> None:
        self._replay = replay
        self._tasks: dict[Key, NewTask] = {}
        for task in tasks:
            if not isinstance(task, NewTask):
                raise InvalidArgument(
                    "a child must be a NewTask, as from `handler.new_task(...)`;"
                    f" got {type(task).__name__}"
                )
            self._tasks[replay.claim(task_pb2.ENTRY_KIND_CHILD, name or task.type)] = task

    def recorded(self) -> pb.JournalEntry | None:
        found = [entry for key in self._tasks if (entry := self._replay.known(key)) is not None]
        for entry in found:
            if entry.status == pb.ENTRY_STATUS_CANCELLED:
                return entry
        if len(found) < len(self._tasks) or any(map(_is_pending, found)):
            return None
        return found[-1] if found else _NOTHING

    def perform(self, may_block: bool) -> Work[pb.JournalEntry]:
        for writes in self._batches():
            self._replay.raise_if_stopped()
            entries = yield from self._replay.write(writes, may_block)
            if any(entry.status == pb.ENTRY_STATUS_CANCELLED for entry in entries):
                break
        entry = self.recorded()
        assert entry is not None, "the cluster never answers a start with PENDING"
        return entry

    def outcome(self, entry: pb.JournalEntry) -> list[Child]:
        children = []
        for key, task in self._tasks.items():
            entry = self._replay.entries[key]
            if entry.status == pb.ENTRY_STATUS_REFUSED:
                is_taken = entry.refusal_reason == AlreadyExists.default_reason
                kind = AlreadyExists if is_taken else FailedPrecondition
                raise recorded(kind(entry.error, entry.refusal_reason))
            children.append(Child(entry.child_id, task.type, key, self._signature_of(task)))
        return children

    def _batches(self) -> Iterator[list[pb.JournalWrite]]:
        writes: list[pb.JournalWrite] = []
        size_bytes = 0
        for key, task in self._tasks.items():
            if (entry := self._replay.entries.get(key)) is not None and not _is_pending(entry):
                continue
            writes.append(write := self._replay.new_write(key))
            size_bytes += self._replay.context.write_child(task, write.start.task)
            if write.cancelled or len(writes) == MOST_WRITES or size_bytes >= MOST_BYTES:
                yield writes
                writes, size_bytes = [], 0
        if writes:
            yield writes

    def _signature_of(self, task: NewTask) -> Signature | None:
        declared = task.declared or self._replay.context.hooks.task_types.get(task.type)
        if declared is None:
            return None
        options = {**declared.defaults, **task.options}
        # Such a child has a result for each of its shards or copies.
        return None if options.get("shards") or options.get("broadcast") else declared.signature


class StartOne(Start):
    def outcome(self, entry: pb.JournalEntry) -> Any:
        return super().outcome(entry)[0]


class Join:
    def __init__(self, replay: Replay, children: Iterable[Child], return_exceptions: bool) -> None:
        self._replay = replay
        self._children = list(children) if isinstance(children, Iterable) else [None]
        self._return_exceptions = return_exceptions
        for child in self._children:
            entry = replay.entries.get(child._key) if isinstance(child, Child) else None
            if entry is None or entry.child_id != child.id:
                raise InvalidArgument(
                    "join takes a list of what this function's ctx.start returned"
                )
        replay.refuse_within_step()
        if self._children:
            # It is named after a child, which is the same in any branch and after any deploy.
            first = self._children[0]
            self._name = f"{first.type[:200]}@{replay.entries[first._key].position}"
            self._key = replay.claim(task_pb2.ENTRY_KIND_JOIN, self._name)

    def recorded(self) -> pb.JournalEntry | None:
        if not self._children:
            return _NOTHING
        entry = self._replay.known(self._key)
        return entry if entry is None or not _has_joined(entry) or not self._unfinished() else None

    def perform(self, may_block: bool) -> Work[pb.JournalEntry]:
        replay = self._replay
        while True:
            write = replay.new_write(self._key)
            positions = {replay.entries[child._key].position for child in self._children}
            write.join.children.extend(sorted(positions))
            [entry] = yield from replay.write([write], may_block)
            if _has_joined(entry) and (unfinished := self._unfinished()):
                yield from replay.read(min(unfinished), max(unfinished))
            if not (_has_joined(entry) and self._unfinished()):
                return entry
            # The entry is that of an earlier release, which joined fewer children.
            self._key = Key(self._key.kind, f"{self._name}+{entry.position}", 0)

    def outcome(self, entry: pb.JournalEntry) -> list[Any]:
        results = []
        for child in self._children:
            try:
                results.append(self._result_of(child))
            except TaskError as error:
                if not self._return_exceptions:
                    raise recorded(error) from None
                results.append(error)
        return results

    def _unfinished(self) -> list[int]:
        entries = (self._replay.entries[child._key] for child in self._children)
        return [entry.position for entry in entries if entry.status == pb.ENTRY_STATUS_STARTED]

    def _result_of(self, child: Child) -> Any:
        replay, what = self._replay, f"the result of child {child.id}"
        entry = replay.entries[child._key]
        if entry.status != pb.ENTRY_STATUS_SUCCEEDED:
            state = entry.child_state
            task = task_pb2.Task(
                id=child.id,
                type=child.type,
                state=task_pb2.STATE_FAILED if state in _NO_FAILURE else state,
                error=read_record(replay, entry.error.encode(), what, bytes.decode),
            )
            StoredTask(task).raise_unless_succeeded()

        def decode(data: bytes) -> Any:
            if child._signature is not None:
                return child._signature.decode_result(msgspec.Raw(data or b"null"))
            # A worker in another language may send any bytes.
            with contextlib.suppress(ValueError):
                return payloads.decode(data)
            return data

        return read_record(replay, entry.result, what, decode)


# Stands for the entry of a start or a join of no children, which records nothing.
_NOTHING = pb.JournalEntry(status=pb.ENTRY_STATUS_SUCCEEDED)
_NO_FAILURE = task_pb2.STATE_UNSPECIFIED, task_pb2.STATE_SUCCEEDED


def _is_pending(entry: pb.JournalEntry) -> bool:
    return entry.status == pb.ENTRY_STATUS_PENDING


def _has_joined(entry: pb.JournalEntry) -> bool:
    return entry.status in (pb.ENTRY_STATUS_SUCCEEDED, pb.ENTRY_STATUS_FAILED)
